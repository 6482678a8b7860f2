#include <pullback/ops/optimizer_step.h>

#include <limits>

namespace pb::ops {
namespace {

void require_parallel(const std::vector<Field>& weights, const char* name, const std::vector<Field>& list) {
  require(list.size() == weights.size(), name, " must hold one tensor for each of the ", weights.size(),
          " weights, got ", list.size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    require(list[i].shape() == weights[i].shape(), name, '.', i, " must have the shape of weights.", i, ", ",
            weights[i].shape(), ", got ", list[i]);
  }
}

template <class Op>
void check_step(const Op& op) {
  require(!op.weights.empty(), "weights is empty");
  require_parallel(op.weights, "gradients", op.gradients);
  if (!op.masters.empty()) require_parallel(op.weights, "masters", op.masters);
  require(op.weight_decay >= 0, "weight_decay must not be negative, got ", op.weight_decay);
  require(op.clip_norm >= 0, "clip_norm must not be negative, got ", op.clip_norm);
}

/// "a=SHAPES b=SHAPES ", for each of `names`.
std::string lists(std::initializer_list<const char*> names, std::string_view shapes) {
  std::string spec;
  for (const char* name : names) spec += text(name, '=', shapes, ' ');
  return spec;
}

/// More tensors than one launch takes.
std::string many_shapes(int count) {
  std::string shapes = "1";
  for (int i = 1; i < count; ++i) shapes += text(',', i % 7);
  return shapes;
}

/// Sizes on both sides of a pack and of a block's chunk.
constexpr const char* ragged = "2x3,0,1,1023,1024,1025,8192,5x1741";

/// The rate is large, so that an error in the update is not lost beside the weight.
void fill_scalars(Draw& draw) {
  draw.values("lr", {0.5});
  draw.values("norm", {4});
}

void infinite_norm(Draw& draw) { draw.values("norm", {std::numeric_limits<double>::infinity()}); }

}  // namespace

void GlobalNorm::shapes(Dims& /*d*/) const { require(!parts.empty(), "parts is empty"); }

void GlobalNorm::samples(Samples& s) {
  s.test("parts=2x3,5");
  s.test("parts=0");
  s.test(text("parts=", ragged));
  s.test(text("parts=", many_shapes(250)));
  s.large("parts=3000x3000,7");
}

void AdamWStep::shapes(Dims& /*d*/) const {
  check_step(*this);
  require_parallel(weights, "m", m);
  require_parallel(weights, "v", v);
  require(counts.size() == (steps.defined() ? 0 : weights.size()), "give steps, or one of counts for each of the ",
          weights.size(), " weights");
  require(beta1 >= 0 && beta1 < 1, "beta1 must be in [0, 1), got ", beta1);
  require(beta2 >= 0 && beta2 < 1, "beta2 must be in [0, 1), got ", beta2);
  require(eps > 0, "eps must be positive, got ", eps);
}

void AdamWStep::samples(Samples& s) {
  const auto uncounted = [](std::string_view shapes) { return lists({"weights", "m", "v", "gradients"}, shapes); };
  const auto plain = [&](std::string_view shapes) { return uncounted(shapes) + "+steps "; };
  s.fill([](Draw& draw) {
    fill_scalars(draw);
    draw.values("steps", {2});
    draw.integers("counts", 0, 9);
    for (int i = 0; draw.has(text("v.", i)); ++i) draw.uniform(text("v.", i), 0.01, 1);
  });
  s.test(plain("2x3,5"));
  s.test(plain(ragged) + lists({"masters"}, ragged) + "beta1=0.8 beta2=0.9 eps=0.1 weight_decay=0.5 clip_norm=1");
  s.test(plain(many_shapes(100)) + "clip_norm=8");
  s.test(plain("2x3,5") + "masters=2x3,5", infinite_norm).exact();
  s.test(uncounted(many_shapes(250)) + "counts=" + std::string(249, ','));
  s.test(uncounted("2x3,5") + "counts=,", infinite_norm).exact();
  s.refuses(uncounted("2x3,5"), "give steps, or one of counts");
  s.refuses("weights=2x3,5 m=2x3,5 v=2x3,5 gradients=2x3,4 +steps", "gradients.1 must have the shape");
  s.refuses(plain("2x3,5") + "masters=2x3", "one tensor for each");
  s.refuses(plain("3") + "beta2=1", "beta2");
}

void SgdStep::shapes(Dims& /*d*/) const {
  check_step(*this);
  if (!velocities.empty() || momentum != 0) require_parallel(weights, "velocities", velocities);
  require(momentum >= 0 && momentum < 1, "momentum must be in [0, 1), got ", momentum);
}

void SgdStep::samples(Samples& s) {
  s.fill(fill_scalars);
  s.test(lists({"weights", "gradients"}, "2x3,5") + "weight_decay=0.5");
  s.test(lists({"weights", "masters", "velocities", "gradients"}, ragged) +
         "momentum=0.5 weight_decay=0.5 clip_norm=1");
  s.test(lists({"weights", "velocities", "gradients"}, "2x3,5") + "momentum=0.5", infinite_norm).exact();
  s.refuses("weights=3 gradients=3 momentum=0.5", "velocities");
}

}  // namespace pb::ops
