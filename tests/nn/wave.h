// Irregular values that another library can make too, so that a test need list only the answers.
#pragma once

#include <pullback/core/tensor.h>

#include <cmath>

namespace pb::testing {

/// Element i, counted from 1, is sin(frequency i^2).
inline Tensor wave(const Shape& shape, double frequency, TensorOptions options) {
  std::vector<double> values(shape.numel());
  for (int i = 1; double& value : values) value = std::sin(frequency * (i * i)), ++i;
  return tensor(values, shape).copy(options);
}

/// The widest float of a device, and the relative error to expect of a short computation in it.
inline TensorOptions widest(Device device) { return {device == Device::cpu ? DType::fp64 : DType::fp32, device}; }
inline double tolerance_of(Device device) { return device == Device::cpu ? 1e-12 : 1e-5; }

}  // namespace pb::testing
