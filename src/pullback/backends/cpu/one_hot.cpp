#include <pullback/ops/one_hot.h>

namespace pb::ops {

void OneHot::cpu() {
  const auto* id = ids.data<std::int32_t>();
  with_any_type(y.dtype(), [&]<class T>() {
    T* to = y.data<T>();
    std::fill_n(to, y.numel(), convert<T>(0.0F));
    for (Index i = 0; i < ids.numel(); ++i) {
      require(id[i] >= 0 && id[i] < classes, "ids holds ", id[i], ", outside [0, ", classes, ")");
      to[i * classes + id[i]] = convert<T>(1.0F);
    }
  });
}

}  // namespace pb::ops
