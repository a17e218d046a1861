#ifndef KILN_BENCH_PEERS_PEERS_H_
#define KILN_BENCH_PEERS_PEERS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/contest.h"
#include "kiln/bench/conv_problem.h"
#include "kiln/bench/matmul_problem.h"
#include "kiln/core/status_macros.h"

namespace kiln::bench {

// Another library, driven at its best. For each kind of job it gives all its promising ways of
// doing it; a null function means that it takes no part. The problem outlives the contenders.
struct Peer {
  template <typename Problem>
  using Entry = absl::StatusOr<std::vector<Contender>> (*)(Problem&);

  std::string name;
  std::string version;
  Entry<MatMulProblem> matmul = nullptr;
  Entry<MatMulProblem> first_matmul = nullptr;  // Generates its code anew in every call.
  Entry<ConvProblem> conv = nullptr;
};

Peer OpenBlas();
Peer OneDnn();

inline std::vector<Peer> Peers() { return {OpenBlas(), OneDnn()}; }

// Kiln and all who have this entry. The contest keeps the problem alive.
template <typename Problem>
absl::StatusOr<Contest> AgainstPeers(const Contender& kiln, Peer::Entry<Problem> Peer::* entry,
                                     const std::shared_ptr<Problem>& problem) {
  Contest contest{{kiln}, [problem](const Contender& one) { return problem->Check(one); }};
  for (const Peer& peer : Peers()) {
    if (peer.*entry == nullptr) continue;
    KILN_ASSIGN_OR_RETURN(const std::vector<Contender> entered, (peer.*entry)(*problem));
    contest.contenders.insert(contest.contenders.end(), entered.begin(), entered.end());
  }
  return contest;
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_PEERS_PEERS_H_
