// What stands behind a `pb_call`. Its members mirror the functions of c_api.h, and throw.
#pragma once

#include <pullback/c_api.h>

#include <optional>

#include "exchange.h"
#include "saved.h"

namespace pb::c_api {

class Call {
 public:
  /// `op` has its attributes, and no tensors.
  explicit Call(AnyOp op) : op_(std::move(op)) {}

  void set_stream(Stream stream);
  void set_allocator(pb_allocate_fn allocate, pb_release_fn release, void* context);
  void set_seed(std::uint64_t seed) { seed_ = seed; }
  void set(pb_group group, std::string_view name, Managed managed, std::uint32_t flags);

  const TensorList& results(pb_group group) const;
  Managed get(pb_group group, std::string_view name) const;

  void infer();
  void forward();
  void vjp();

 private:
  enum class Stage : std::uint8_t { open, inferred, ran, failed, finished };

  void set_input(std::string_view name, const Foreign& given, bool wants_grad);
  /// Checks the inputs, and returns the device of the outputs.
  Device check_inputs() const;
  NamedTensors checked_cotangents(OpRef op) const;
  void require_reachable(const Tensor& tensor, std::string_view name) const;
  /// Runs `work` with this call's stream, allocator and seed.
  void run(Device device, const std::function<void()>& work);
  template <class... Parts>
  void expect(bool ok, const Parts&... parts) const {
    require<InputError>(ok, op_.def().name, ": ", parts...);
  }

  AnyOp op_;
  Stage stage_ = Stage::open;
  std::optional<Saved> saved_;
  NamedTensors restored_, cotangents_;
  TensorList outputs_, saved_tensors_, gradients_;
  // Serial numbers of storages. The doubted are on a GPU, and came without PB_VALID_ADDRESS.
  std::vector<std::uint64_t> read_only_, doubted_;
  std::vector<std::pair<Shape, Shape>> kept_layouts_;  // shapes and strides

  std::optional<int> gpu_;  // none while all is on the CPU
  Stream stream_ = nullptr;
  std::shared_ptr<Allocator> allocator_;
  std::uint64_t seed_ = 0;
};

}  // namespace pb::c_api
