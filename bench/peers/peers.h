#ifndef KILN_BENCH_PEERS_PEERS_H_
#define KILN_BENCH_PEERS_PEERS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/contest.h"
#include "kiln/bench/matmul_problem.h"

namespace kiln::bench {

// Another library, driven at its best. For each kind of job it gives all its promising ways of
// doing it; a null function means that it takes no part. The problem outlives the contenders.
struct Peer {
  using MatMulEntry = absl::StatusOr<std::vector<Contender>> (*)(MatMulProblem&);

  std::string name;
  std::string version;
  MatMulEntry matmul = nullptr;
  MatMulEntry first_matmul = nullptr;  // Generates its code anew in every call.
};

Peer OpenBlas();
Peer OneDnn();

inline std::vector<Peer> Peers() { return {OpenBlas(), OneDnn()}; }

}  // namespace kiln::bench

#endif  // KILN_BENCH_PEERS_PEERS_H_
