#include <pullback/core/settings.h>
#include <pullback/nn/accumulator.h>
#include <pullback/nn/launcher.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/optimizer.h>
#include <pullback/pullback.h>

#include "tools/mpirun.h"

using namespace pb;
using namespace pb::testing;

namespace {

std::optional<detail::Launch> launch_with(std::map<std::string, std::string> variables) {
  static std::map<std::string, std::string> current;
  current = std::move(variables);
  return detail::find_launch([](const char* name) { return current.contains(name) ? current[name].data() : nullptr; });
}

/// Backward reaches its layers in the order of their names, which is the opposite of an accumulator's first guess.
struct Net : Module {
  explicit Net(TensorOptions options)
      : first(child("z", Linear(4, 200, options))),
        last(child("a", Linear(200, 1, options))),
        rare(parameter("rare", ones({1}, options))),
        unused(parameter("unused", ones({1}, options))) {}

  /// Only some rows reach `rare`.
  Tensor sum_of_losses(const Tensor& x, bool with_rare) const {
    const Tensor y = last(tanh(first(x)));
    return sum(square(with_rare ? y * rare : y));
  }

  Child<Linear> first, last;
  Tensor rare, unused;
};

/// It has a kernel but no VJP, so backward runs `compose` on a tape of its own.
struct Squared {
  In<"N"> x;
  Out<"N"> y{};
  PB_OP("squared", x, y);

  void cpu() { assign(y, x * x); }
  void compose() { y = x * x; }
  static void samples(Samples& /*s*/) {}
};

/// Counts the exchanges that begin during backward, each of which is a write to the sums' storage.
struct Sends : Observer {
  explicit Sends(const Tensor& sum) : sum(sum), start(sum.storage().version()) {}
  void before(const OpEvent& event) override {
    if (event.pass == Pass::vjp) count = sum.storage().version() - start;
  }
  Tensor sum;
  std::uint32_t start, count = 0;
};

void train_together(const Communicator& world, Device device) {
  const TensorOptions options{DType::fp32, device};
  seed(world.rank());
  const Net net(options);
  for (const auto& [name, parameter] : net.parameters()) world.broadcast(parameter);
  Sgd optimizer(net.parameters(), {.lr = 0.01});
  Accumulator sums(net.parameters(), world, 1024);
  Tensor some_sum;
  for (int step = 0; step < 4; ++step) {
    seed(100 + step);
    std::vector<Tensor> rows;  // in turn, one rank of several has none
    Index total = 0;
    for (int rank = 0; rank < world.size(); ++rank) {
      rows.push_back(normal({rank > 0 && rank == step ? 0 : 2 + rank, 4}, options));
      total += rows.back().size(0);
    }
    const auto loss_of = [&](int rank) { return net.sum_of_losses(rows[rank], rank == 2); };

    const Index own = rows[world.rank()].size(0);
    sums.begin(own);
    if (own > 0) {
      Tape tape;
      const Tensor loss = loss_of(world.rank()) / static_cast<double>(own);
      Sends sends(step == 0 ? loss : some_sum);
      const ObserverScope scope(sends);
      sums.add(tape, loss, own);
      if (step > 0) CHECK(sends.count > 0);
    }
    const Gradients& got = sums.finish();
    some_sum = got[net.first->parameters().begin()->second];

    Tape tape;
    Tensor loss = loss_of(0);
    for (int rank = 1; rank < world.size(); ++rank) loss = rows[rank].size(0) > 0 ? loss + loss_of(rank) : loss;
    loss = loss / static_cast<double>(total);
    const Gradients expected = tape.backward(loss);
    CHECK(relative_error(sums.loss(), loss) < 1e-5);
    for (const auto& [name, parameter] : net.parameters()) {
      CHECK_MESSAGE(got.contains(parameter) == expected.contains(parameter), name);
      if (got.contains(parameter)) CHECK_MESSAGE(relative_error(got[parameter], expected[parameter]) < 1e-5, name);
    }
    optimizer.step(got);
  }
  for (const auto& [name, parameter] : net.parameters()) {
    const Tensor first = parameter.copy();
    world.broadcast(first);
    CHECK_MESSAGE(identical(first, parameter), name);
  }
}

/// Runs the test that is named `name` again, in each rank of a job, where it calls `body`.
void in_job(int count, const char* name, const std::function<void(const Communicator&)>& body) {
  if (std::getenv("PULLBACK_TEST_RANK") != nullptr) {
    const Communicator world = Communicator::join();
    REQUIRE(world.size() == count);
    body(world);
    return world.leave();
  }
  // The link, unlike the path that it holds, still leads to this program once a build has replaced the file.
  const Words command{"env", "PULLBACK_TEST_RANK=1", text("/proc/", getpid(), "/exe"), text("-tc=", name)};
  const Result result = Process(".", Process::Command{mpirun() + ranks(count, command)}).finish();
  CHECK_MESSAGE(result.status == 0, result.out, result.errors);
  CHECK_MESSAGE(result.out.find(" 1 passed") != std::string::npos, result.out);
}

}  // namespace

TEST_CASE("launchers are told apart") {
  CHECK(!launch_with({}));
  CHECK(!launch_with({{"SLURM_NTASKS", "8"}, {"SLURM_LOCALID", "0"}}));  // a batch script itself
  CHECK(!launch_with({{"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}}));
  const detail::Launch srun = launch_with({{"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "3"}, {"PMI_SIZE", "8"}})
                                  .value_or(detail::Launch{});
  CHECK((srun.mpi.empty() && srun.ranks == 8 && srun.local_rank == 3));
  const detail::Launch nested =
      launch_with({{"SLURM_STEP_NUM_TASKS", "2"}, {"OMPI_COMM_WORLD_SIZE", "16"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "5"}})
          .value_or(detail::Launch{});
  CHECK((nested.mpi == "Open MPI" && nested.ranks == 16 && nested.local_rank == 5));
  CHECK_ERROR(launch_with({{"PMI_SIZE", "two"}}), "PMI_SIZE", "two");
}

TEST_CASE("a rank takes its GPU from those that it is given") {
  CHECK(detail::choose_gpu(nullptr, 3) == "3");
  CHECK(detail::choose_gpu("4,6,GPU-ab", 1) == "6");
  CHECK(detail::choose_gpu("4,6,GPU-ab", 2) == "GPU-ab");
  CHECK(detail::choose_gpu("0", 5) == "0");
  CHECK(detail::choose_gpu("2,-1,3", 2) == "2");
  CHECK(detail::choose_gpu("", 1).empty());
}

TEST_CASE("a process on its own is a job that changes nothing") {
  const Communicator alone;
  CHECK((!alone && alone.rank() == 0 && alone.size() == 1 && alone.sum(3) == 3 && alone.broadcast("a") == "a"));
  CHECK_ERROR(alone.start_sum(zeros({2}, {DType::bf16})), "fp32", "bf16[2]");
}

TEST_CASE("an accumulator leaves out the gradients of a tape that runs inside its backward") {
  const Tensor w = tensor({1.0, 2.0}).set_wants_grad(true);
  Accumulator sums({{"w", w}});
  sums.begin(1);
  Tape tape;
  const Tensor loss = recompute([=] {
    const Tensor slope = [&] {
      Tape inner;
      return inner.backward(sum(square(w))).take(w);
    }();
    return sum(w * stop_gradient(slope)) + sum(call(Squared{w}).y);
  });
  sums.add(tape, loss, 1);
  CHECK(sums.finish()[w].to_vector() == std::vector{4.0, 8.0});
}

MPI_TEST_CASE("three ranks send buckets during backward and stay identical") {
  in_job(3, "three ranks send buckets*", [](const Communicator& world) {
    CHECK(world.broadcast(text("from ", world.rank())) == "from 0");
    if (std::getenv("OMP_NUM_THREADS") == nullptr) {
      CHECK(cpu_threads() <= std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / 3));
    }
    train_together(world, Device::cpu);
  });
}

TEST_CASE("one rank sends buckets through NCCL during backward" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || !has_mpirun())) {
  in_job(1, "one rank sends buckets*", [](const Communicator& world) {
    CHECK(world.engine(Device::cuda).starts_with("NCCL 2."));
    train_together(world, Device::cuda);
  });
}
