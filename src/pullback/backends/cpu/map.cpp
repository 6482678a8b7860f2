#include <pullback/backends/cpu/map.h>
#include <pullback/backends/joint_layout.h>

namespace pb::cpu {

void for_each_run(std::span<const Tensor* const> operands, const RunBody& body) {
  const Index numel = operands[0]->numel();
  if (numel == 0) return;
  constexpr std::size_t most_operands = 4;
  const JointLayout<most_operands> layout(operands);
  std::array<Index, most_operands> steps{};
  for (std::size_t k = 0; k < operands.size(); ++k) steps[k] = layout.strides[k][-1];

  parallel_for(numel, light_grain, [&](Index begin, Index end) {
    layout.for_each_run(begin, end, [&](Index count, const Index* offsets) { body(count, offsets, steps.data()); });
  });
}

}  // namespace pb::cpu
