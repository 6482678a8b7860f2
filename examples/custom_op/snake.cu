#include <pullback/backends/cuda/map.cuh>

#include "snake.h"

struct SnakeElement {
  float eps;
  __device__ float operator()(float x, float alpha) const {
    const float s = sinf(alpha * x);
    return x + s * s / (alpha + eps);
  }
};

void Snake::cuda(pb::Stream stream) {
  using pb::cuda::Source;
  pb::cuda::with_float(x.dtype(), [&]<class T>() {
    pb::cuda::map<T>(stream, y, SnakeElement{static_cast<float>(eps)}, Source<T>{x}, Source<T>{alpha});
  });
}
