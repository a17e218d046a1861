#ifndef KILN_BENCH_PEERS_PEERS_H_
#define KILN_BENCH_PEERS_PEERS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/layer_problem.h"
#include "kiln/bench/harness/matmul_problem.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/core/platform/isa.h"

namespace kiln::bench {

using Contenders = absl::StatusOr<std::vector<Contender>>;

// Another library, driven at its best. For each kind of job it gives all its promising ways of
// doing it, which may be none; a null function means that it never takes part. The problem outlives
// the contenders.
struct Peer {
  template <typename Problem>
  using Entry = Contenders (*)(Problem&);

  std::string name;
  std::string version;
  Entry<MatMulProblem> matmul = nullptr;
  Entry<MatMulProblem> first_matmul = nullptr;  // Generates its code anew in every call.
  Entry<ConvProblem> conv = nullptr;
  // The same within a network, where the image and the output stay in the peer's own layout.
  Entry<ConvProblem> conv_in_own_layout = nullptr;
  Entry<LayerProblem> int8_layer = nullptr;  // u8 times i8.
  Entry<LayerProblem> llm_layer = nullptr;   // f32 times half-precision or block-quantised weights.
};

Peer OpenBlas();
Peer OneDnn();
Peer Libxsmm();
Peer Xnnpack();
Peer Gemmlowp();
Peer Ggml();
Peer OnnxRuntime();
Peer Ncnn();

inline const std::vector<Peer>& Peers() {
  static const auto* const kPeers = new std::vector{OpenBlas(), OneDnn(), Libxsmm(),     Xnnpack(),
                                                    Gemmlowp(), Ggml(),   OnnxRuntime(), Ncnn()};
  return *kPeers;
}

// Hides from XNNPACK what the CPU has beyond `cap`. Call it before Peers().
void CapXnnpack(Isa cap);

// ggml's own quantiser for the type of this name, such as "q4_k".
Encoder GgmlEncoder(const std::string& type_name);

// gemmlowp's packer, set up as for the left operand of its kernel, and where it writes.
struct PeerPacker {
  Contender contender;
  PanelFormat format;
  std::byte* panels;
  const int32_t* sums;
};
// `lines` holds u8, with either stride 1.
PeerPacker GemmlowpPacker(const TensorView& lines);

// Adds all who have this entry.
template <typename Problem>
absl::Status EnterPeers(Peer::Entry<Problem> Peer::* entry, Problem& problem, Contest& contest) {
  for (const Peer& peer : Peers()) {
    if (peer.*entry == nullptr) continue;
    KILN_ASSIGN_OR_RETURN(const std::vector<Contender> entered, (peer.*entry)(problem));
    contest.contenders.insert(contest.contenders.end(), entered.begin(), entered.end());
  }
  return absl::OkStatus();
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_PEERS_PEERS_H_
