// How each instruction set multiplies codes by rounded activations.
//
// `Dots` and `Sums` are its widest register, as kDotLanes integers or floats.
//
// Along a row, where the values of kRunsAtOnce runs are divided among the lanes, half by half:
//
//   partial_dots<kSigned>(runs, x)
//   spread<kCount>(terms, first)        kCount of eight terms, each filling equally many lanes
//   lane_total(sums, more)              the sum of all lanes of both
//
// Across rows, where each lane holds four codes of its own row:
//
//   add_dots<kSigned>(dots, codes, x)   adds their products with the four activations in `x`
//   settle(settled, dots)               adds them as 32-bit integers, which they need not be yet
//   steps_to_settle(largest)            how often codes of that magnitude may be added before
//
// Both take signed codes as if kSignedBias were added; `for_dots` prepares them for `add_dots`.
// A panel's tile is kTileRegisters registers of rows by kTileTokens tokens.
#pragma once

#include "lanes/eights.h"

#if defined(JAXGGML_AVX512)
#include "cpu/dots/avx512.h"
#elif defined(JAXGGML_AVX2)
#include "cpu/dots/avx2.h"
#elif defined(JAXGGML_NEON)
#include "cpu/dots/neon.h"
#else
#include "cpu/dots/baseline.h"
#endif
