// The problems of the steps that decode or encode blocks.
#pragma once

#include "core/problems.h"
#include "search/problem.h"
#include "steps/dequantize.h"
#include "steps/get_rows.h"
#include "steps/quantize.h"
#include "steps/search.h"
#include "steps/set_rows.h"

namespace jaxggml {

Decoding problem_of(const DequantizeStep& step);
Decoding problem_of(const GetRowsStep& step);
Encoding problem_of(const QuantizeStep& step);
Encoding problem_of(const SetRowsStep& step);
Search problem_of(const SearchStep& step);

// The rows of `x` go to `out`, which has the layout of `table`.
Encoding encoding_of(const Array& x, const Blocks& table, const Array& scale, const Array& out);

// For `values` values in rows of `columns`, and a result of `bytes` bytes.
Search search_of(int64_t type, InputFloats x, int64_t values, int64_t columns, void* out,
                 int64_t bytes);
// Gives each row of `importance` to an equal number of the search's rows.
void weigh(Search& search, const float* importance, int64_t values, int64_t columns);

}  // namespace jaxggml
