#include "kiln/ops/weights/output_heads.h"

#include <gtest/gtest.h>

#include <string>

#include "kiln/core/format/quant_formats.h"

namespace kiln {
namespace {

TEST(OutputHeadsTest, HeadsOfRealModelsAreKnown) {
  for (const std::string name : {"lm_head",
                                 "language_model.lm_head",
                                 "embed_out",
                                 "output",
                                 "transformer.output_layer",
                                 "proj_out",
                                 "cls.predictions.decoder",
                                 "lm_head.decoder",
                                 "vocab_projector",
                                 "generator_lm_head",
                                 "head",
                                 "head.fc",
                                 "heads.head",
                                 "fc",
                                 "classifier",
                                 "classifier.1",
                                 "classifier.out_proj",
                                 "score",
                                 "lm_heads.3",
                                 "decoder",
                                 "transformer.ff_out",
                                 "0.output",
                                 "model.layers.61.shared_head.head"}) {
    EXPECT_TRUE(IsOutputHead(name)) << name;
    EXPECT_TRUE(IsOutputHead(name + ".weight")) << name;
    EXPECT_FALSE(IsTokenTable(name)) << name;
  }
}

TEST(OutputHeadsTest, TokenTablesOfRealModelsAreKnown) {
  for (const std::string name :
       {"wte", "transformer.wte", "model.embed_tokens", "bert.embeddings.word_embeddings", "shared",
        "tok_embeddings", "gpt_neox.embed_in", "token_embd", "backbone.embeddings"}) {
    EXPECT_TRUE(IsTokenTable(name)) << name;
    EXPECT_TRUE(IsTokenTable(name + ".weight")) << name;
    EXPECT_FALSE(IsOutputHead(name)) << name;
  }
}

TEST(OutputHeadsTest, InnerLayersAreNeither) {
  for (const char* name :
       {"", "weight", "0", "encoder.layer.0.attention.output.dense", "layer.0.output.dense",
        "layers.0.attention.output", "attention.output", "blk.0.attn_output.weight",
        "transformer_blocks.3.proj_out", "blocks.0.ff_out", "blocks.0.mlp.fc", "lm_head.dense",
        "cls.predictions.transform.dense", "pre_classifier", "decoder.layers.0.fc2", "overhead",
        "wpe", "embeddings.position_embeddings", "layers.0.mlp.shared_expert.up_proj"}) {
    EXPECT_FALSE(IsOutputHead(name)) << name;
    EXPECT_FALSE(IsTokenTable(name)) << name;
  }
}

TEST(OutputHeadsTest, AHeadHasEightBitsOrMore) {
  using enum WeightType;
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks)) EXPECT_EQ(HeadTypeFor(type), kQ8_0);
  for (const WeightType type : WeightTypesWhere(IsNBits)) EXPECT_EQ(HeadTypeFor(type), kNBits8);
  for (const WeightType type : {kAuto, kF32, kF16, kBF16, kInt8, kQ8_0, kNBits8})
    EXPECT_EQ(HeadTypeFor(type), type);
}

}  // namespace
}  // namespace kiln
