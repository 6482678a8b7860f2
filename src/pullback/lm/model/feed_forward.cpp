#include <pullback/lm/model/feed_forward.h>

namespace pb::lm {

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const Site& site, const MlpConfig& config) : activation_(config.activation) {
    if (config.fused_gate_up) {
      gate_and_up_ = {input_projection(site, "gate_up_proj", 2 * config.inner_width, config.bias)};
    } else {
      gate_and_up_ = {input_projection(site, "gate_proj", config.inner_width, config.bias),
                      input_projection(site, "up_proj", config.inner_width, config.bias)};
    }
    down_proj_ = output_projection(site, "down_proj", config.inner_width, config.bias);
  }

  Tensor operator()(const Tensor& x, Tensor* residual) const override {
    return project_swiglu(x, gate_and_up_, down_proj_, activation_, residual);
  }

 private:
  GluActivation activation_;
  std::vector<Child<Projection>> gate_and_up_;
  Child<Projection> down_proj_;
};

std::shared_ptr<FeedForward> make_feed_forward(const Site& site, const FeedForwardConfig& config) {
  return make_part<FeedForward>(site, config);
}

}  // namespace pb::lm
