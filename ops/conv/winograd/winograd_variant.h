#ifndef KILN_OPS_CONV_WINOGRAD_WINOGRAD_VARIANT_H_
#define KILN_OPS_CONV_WINOGRAD_WINOGRAD_VARIANT_H_

#include "kiln/core/tensor/layout.h"
#include "kiln/ops/conv/conv.h"

namespace kiln {

// The side of the tile that a checked call's Winograd variant has: 2, 4 or 6. Zero stands for the
// direct product. It decides the result's bits, so it depends on nothing but the types, the
// filter's shape, the options and the height and width of the output, and it may never change.
int WinogradTileFor(DType image, const Layout& filter, const Layout& output,
                    const ConvOptions& options);

}  // namespace kiln

#endif  // KILN_OPS_CONV_WINOGRAD_WINOGRAD_VARIANT_H_
