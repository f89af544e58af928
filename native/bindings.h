// What the two halves of the Python face share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ops/matrix.h"

namespace nb = nanobind;

namespace tokenloom {

using Vector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using NumpyFloats = nb::ndarray<nb::numpy, float>;

std::span<const float> span_of(const auto& array) { return {array.data(), array.size()}; }

inline Rows rows_of(const RawRows& raw, Dtype dtype) {
    return {raw.data(), dtype, int(raw.shape(0)), int(raw.shape(1) / (dtype == Dtype::f32 ? 4 : 2))};
}

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
    auto* const owned = new std::vector<T>(std::move(values));
    return {owned->data(), shape,
            nb::capsule(owned, [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); })};
}

void bind_program(nb::module_& module);

}  // namespace tokenloom
