#include <pullback/check/profile.h>
#include <pullback/config.h>

#if PB_WITH_CUDA
#include <pullback/backends/cuda/device/event.h>
#include <pullback/backends/cuda/gemm/autotune.h>
#endif

namespace pb {
namespace {

/// What a stretch of time belongs to: an op's pass or, with no name, whatever lies between ops.
using Activity = std::pair<std::string, Pass>;

/// One run, as consecutive stretches between events.
class Timeline final : public Observer {
 public:
  explicit Timeline(Device device, RowNamer name = {}) : device_(device), name_(std::move(name)) { mark(Activity{}); }

  void before(const OpEvent& event) override {
    if (event.depth > 0) return;
    keep_host_ahead();
    mark(Activity{name_ ? name_(event) : event.op.def().name, event.pass});
  }

  void after(const OpEvent& event) override {
    if (event.depth == 0) mark(Activity{});
  }

  /// Ends the stretch in progress, and begins one that counts for `next`, or for nothing.
  void mark(std::optional<Activity> next) { marks_.push_back({backend(device_).record(), std::move(next)}); }

  /// A GPU that catches up with the host idles between events. So when it comes close, it is held back, off the clock.
  void keep_host_ahead() {
#if PB_WITH_CUDA
    constexpr std::size_t least_lead = 32;
    if (device_ != Device::cuda) return;
    const std::size_t watched = std::max(last_hold_, marks_.size() - std::min(marks_.size(), least_lead));
    if (last_hold_ > 0 && !dynamic_cast<const cuda::CudaEvent&>(*marks_[watched].event).reached()) return;
    mark(std::nullopt);
    cuda::stall(current_stream(), std::chrono::milliseconds(5));
    last_hold_ = marks_.size();
    mark(std::nullopt);
#endif
  }

  /// Ends the run, waits for it, and calls `f(activity, ms)` for each stretch that counts.
  template <class F>
  void finish(const F& f) {
    mark(std::nullopt);
    synchronize(device_);
    for (std::size_t i = 0; i + 1 < marks_.size(); ++i) {
      const auto& [event, activity] = marks_[i];
      if (activity) f(*activity, marks_[i + 1].event->ms_since(*event));
    }
  }

 private:
  struct Mark {
    std::unique_ptr<Event> event;
    std::optional<Activity> activity;
  };

  Device device_;
  RowNamer name_;
  std::vector<Mark> marks_;
  [[maybe_unused]] std::size_t last_hold_ = 0;  // the mark that follows it
};

/// The median length of a stretch that holds nothing.
double event_ms(Device device) {
  Timeline timeline(device);
  timeline.keep_host_ahead();
  for (int i = 0; i < 64; ++i) timeline.mark(Activity{});
  std::vector<double> times;
  timeline.finish([&](const Activity& /*activity*/, double ms) { times.push_back(ms); });
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

Profile profile(const Workload& workload, Device device, int repeats, const RowNamer& name) {
  constexpr int warm_ups = 2;
  require(repeats > 0, "profile: repeats must be positive, got ", repeats);
  const double overhead = event_ms(device);
  struct Sum {
    double calls = 0, ms = 0;
  };
  std::map<Activity, Sum> sums;
  // The warm-ups are observed too: a workload may take another way when it is not, such as replaying a graph.
  for (int run = -warm_ups; run < repeats; ++run) {
    if (workload.prepare) workload.prepare();
    Timeline timeline(device, name);
    timeline.keep_host_ahead();
    timeline.mark(Activity{});
    {
      const ObserverScope observing(timeline);
      workload.run();
    }
    timeline.finish([&](const Activity& activity, double ms) {
      if (run < 0) return;
      sums[activity].calls += 1;
      sums[activity].ms += ms - overhead;
    });
  }

  Profile result;
  for (const auto& [activity, sum] : sums) {
    const double ms = std::max(sum.ms, 0.0) / repeats;
    result.total_ms += ms;
    if (activity.first.empty()) {
      result.outside_ms = ms;
    } else {
      result.rows.push_back({activity.first, activity.second, sum.calls / repeats, ms});
    }
  }
  std::ranges::sort(result.rows, std::greater(), &Profile::Row::ms);
  return result;
}

}  // namespace pb
