#include <pullback/lm/model/feed_forward.h>

namespace pb::lm {

class GatedMlp : public FeedForward {
 public:
  GatedMlp(const Site& site, const MlpConfig& config)
      : gate_proj_(input_projection(site, "gate_proj", config.inner_width, config.bias)),
        up_proj_(input_projection(site, "up_proj", config.inner_width, config.bias)),
        down_proj_(output_projection(site, "down_proj", config.inner_width, config.bias)) {}

  Tensor operator()(const Tensor& x) const override { return project_swiglu(x, gate_proj_, up_proj_, down_proj_); }

 private:
  Child<Projection> gate_proj_, up_proj_, down_proj_;
};

std::shared_ptr<FeedForward> make_feed_forward(const Site& site, const FeedForwardConfig& config) {
  return make_part<FeedForward>(site, config);
}

}  // namespace pb::lm
