#include <pullback/lm/model/feed_forward.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/unary.h>

namespace pb::lm {

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const Site& site, const MlpConfig& config) : config_(config) {
    if (config.fused_gate_up) {
      gate_up_proj_ = input_projection(site, "gate_up_proj", 2 * config.inner_width, config.bias);
    } else {
      gate_proj_ = input_projection(site, "gate_proj", config.inner_width, config.bias);
      up_proj_ = input_projection(site, "up_proj", config.inner_width, config.bias);
    }
    down_proj_ = output_projection(site, "down_proj", config.inner_width, config.bias);
  }

  Tensor operator()(const Tensor& x) const override {
    const bool is_silu = config_.activation == Activation::silu;
    if (is_silu && !gate_up_proj_) return project_swiglu(x, gate_proj_, up_proj_, down_proj_);
    const Tensor both = gate_up_proj_ ? gate_up_proj_(x) : project_together(x, {gate_proj_, up_proj_});
    const std::vector<Tensor> halves = split(both, {config_.inner_width, config_.inner_width}, -1);
    return down_proj_(is_silu ? swiglu(halves[0], halves[1]) : gelu_tanh(halves[0]) * halves[1]);
  }

 private:
  MlpConfig config_;
  Child<Projection> gate_proj_, up_proj_, gate_up_proj_, down_proj_;
};

std::shared_ptr<FeedForward> make_feed_forward(const Site& site, const FeedForwardConfig& config) {
  return make_part<FeedForward>(site, config);
}

}  // namespace pb::lm
