#include <pullback/backends/cpu/map.h>
#include <pullback/backends/joint_layout.h>

namespace pb::cpu {

void for_each_run(std::span<const Tensor* const> operands, const RunBody& body) {
  const Index numel = operands[0]->numel();
  if (numel == 0) return;
  constexpr std::size_t most_operands = 4;
  const JointLayout<most_operands> layout(operands);
  const Index run = layout.shape[-1];
  std::array<Index, most_operands> steps{};
  for (std::size_t k = 0; k < operands.size(); ++k) steps[k] = layout.strides[k][-1];

  parallel_for(numel, light_grain, [&](Index begin, Index end) {
    while (begin < end) {
      std::array<Index, most_operands> offsets{};
      Index rest = begin;
      for (int axis = layout.shape.rank() - 1; rest > 0; --axis) {
        const Index position = rest % layout.shape[axis];
        rest /= layout.shape[axis];
        for (std::size_t k = 0; k < operands.size(); ++k) offsets[k] += position * layout.strides[k][axis];
      }
      const Index count = std::min(end - begin, run - begin % run);
      body(count, offsets.data(), steps.data());
      begin += count;
    }
  });
}

}  // namespace pb::cpu
