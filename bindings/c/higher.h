// The VJP of a VJP, to any order. docs/c-api.md gives the names of the tensors.
#pragma once

#include "saved.h"

namespace pb::c_api {

/// K of a cotangent called "K:NAME", and 1 of any other.
int order_of(std::string_view cotangent);

/// `first` are the op's cotangents, and `higher`, which is not empty, those of orders 2 and up.
TensorList higher_vjp(const Saved& saved, const NamedTensors& first, const NamedTensors& higher);

}  // namespace pb::c_api
