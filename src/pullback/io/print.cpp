// Tensors as text.
#include <fmt/format.h>
#include <pullback/core/tensor.h>

#include <ostream>

namespace pb {
namespace {

constexpr Index most_shown_whole = 1000, edge = 3;

/// A copy on the CPU of just the entries that are shown, so that printing a large tensor moves little.
Tensor ends_of(const Tensor& tensor) {
  Tensor kept = tensor;
  for (int axis = 0; axis < tensor.rank() && tensor.numel() > most_shown_whole; ++axis) {
    if (tensor.size(axis) <= 2 * edge) continue;
    Shape shape = kept.shape();
    shape[axis] = 2 * edge;
    const Tensor ends = empty(shape, kept.options());
    assign(ends.narrowed(axis, 0, edge), kept.narrowed(axis, 0, edge));
    assign(ends.narrowed(axis, edge, edge), kept.narrowed(axis, kept.size(axis) - edge, edge));
    kept = ends;
  }
  return kept.copy({is_float(tensor.dtype()) ? DType::fp64 : DType::int64, Device::cpu});
}

class Printer {
 public:
  explicit Printer(const Tensor& tensor) : whole_(tensor.shape()) {
    const Tensor shown = ends_of(tensor.detached());
    shown_ = shown.shape();
    for (Index i = 0; i < shown.numel(); ++i) {
      if (is_float(tensor.dtype())) {
        cells_.push_back(fmt::format("{:.{}g}", shown.data<double>()[i], tensor.dtype() == DType::bf16 ? 4 : 6));
      } else {
        const Index value = shown.data<Index>()[i];
        cells_.push_back(tensor.dtype() == DType::boolean ? fmt::format("{}", value != 0) : text(value));
      }
      width_ = std::max(width_, cells_.back().size());
    }
  }

  /// The next block of `axis` and the axes after it.
  std::string next(int axis) {
    if (axis == shown_.rank()) return fmt::format("{:>{}}", cells_[printed_++], width_);
    const std::string separator =
        axis == shown_.rank() - 1 ? ", " : ",\n" + std::string(static_cast<std::size_t>(axis) + 1, ' ');
    std::string block = "[";
    for (Index i = 0; i < shown_[axis]; ++i) {
      if (i > 0) block += separator;
      if (i == edge && shown_[axis] < whole_[axis]) block += "..." + separator;
      block += next(axis + 1);
    }
    return block + ']';
  }

 private:
  Shape whole_, shown_;
  std::vector<std::string> cells_;
  std::size_t width_ = 0, printed_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << to_string(tensor);
  if (!tensor.defined()) return out;
  if (tensor.device() != Device::cpu) out << " on " << tensor.device();
  if (tensor.is_placeholder() || tensor.numel() == 0) return out;
  return out << (tensor.rank() > 1 ? '\n' : ' ') << Printer(tensor).next(0);
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }
std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }
std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace pb
