#ifndef KILN_OPS_WEIGHTS_OUTPUT_HEADS_H_
#define KILN_OPS_WEIGHTS_OUTPUT_HEADS_H_

// The rule by which `kiln pack` and kiln.torch.convert keep a model's output head at 8 bits or
// more. No later layer averages a head's rounding errors away: they go straight into the logits.
//
// A name is a module's or a tensor's dotted path, with or without a final ".weight". In doubt a
// layer counts as a head, since that costs a few bytes and the opposite mistake costs accuracy.

#include "absl/strings/string_view.h"
#include "kiln/core/format/weight_format.h"

namespace kiln {

// Whether the layer makes logits, as "lm_head", "cls.predictions.decoder" and "head.fc" do. Inner
// layers such as "layer.0.attention.output.dense" do not.
bool IsOutputHead(absl::string_view name);

// Whether it is a table of token embeddings, which serves as the head when the two are tied.
bool IsTokenTable(absl::string_view name);

// The type for a head among weights of `type`: that type if it has 8 bits or more, and otherwise
// the 8-bit type of its family.
WeightType HeadTypeFor(WeightType type);

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_OUTPUT_HEADS_H_
