#include <pullback/check/gradcheck.h>
#include <pullback/check/replay.h>
#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

namespace pb {
namespace {

using testing::identical;
using testing::relative_error;

constexpr TensorOptions on_host{DType::fp64, Device::cpu};
const std::vector<std::string> token_inputs{"q", "k", "v", "lr0", "lr1", "lr2"}, rate_inputs{"lr0", "lr1", "lr2"};
const std::vector<std::string> weight_inputs{"w0", "w1", "w2"}, outputs{"o", "w0_out", "w1_out", "w2_out"};

/// The sizes and dtype that select one kernel.
struct Kernel {
  Index d, dh;
  TensorOptions options;

  double tolerance() const { return options.dtype == DType::bf16 ? 4e-2 : 1e-4; }
};

constexpr Kernel on_chip{64, 64, {DType::bf16, Device::cuda}}, small_heads{48, 24, on_chip.options},
    large_heads{128, 64, on_chip.options};

void for_each_kernel(Device device, const std::function<void(const Kernel&)>& test) {
  std::vector<Kernel> kernels{{12, 9, {DType::fp32, device}}, {40, 72, {DType::bf16, device}}};
  if (device == Device::cuda) kernels.insert(kernels.end(), {on_chip, small_heads, large_heads});
  for (const Kernel& kernel : kernels) {
    INFO(text("d = ", kernel.d, " in ", kernel.options.dtype));
    test(kernel);
  }
}

struct Sizes {
  Index length, context = 0, batch = 2;
};

/// The inputs of a call, by name. q and k have a length near 1, unless `unit_normal` draws them and the weights from
/// N(0, 1).
NamedTensors draw(const Kernel& kernel, Sizes sizes, bool unit_normal = false) {
  const auto random = [&](Index rows, Index cols, double variance) {
    return normal({sizes.batch, rows, cols}, kernel.options, 0, unit_normal ? 1 : std::sqrt(variance));
  };
  const double per_d = 1 / static_cast<double>(kernel.d), per_dh = 1 / static_cast<double>(kernel.dh);
  NamedTensors x{{"q", random(sizes.length, kernel.d, per_d)},
                 {"w0", random(kernel.d, kernel.dh, 2 * per_d)},
                 {"w1", random(kernel.dh, kernel.d, 2 * per_dh)},
                 {"w2", random(kernel.d, kernel.dh, 2 * per_d)}};
  const auto add_pairs = [&](const std::string& prefix, Index tokens) {
    x[prefix + "k"] = random(tokens, kernel.d, per_d);
    x[prefix + "v"] = random(tokens, kernel.d, 1);
    const TensorOptions wide{widened(kernel.options.dtype), kernel.options.device};
    for (const std::string& rate : rate_inputs)
      x[prefix + rate] = uniform({sizes.batch, tokens, 1}, wide, 0.001, 0.021);
  };
  add_pairs("", sizes.length);
  if (sizes.context > 0) add_pairs("ctx_", sizes.context);
  return x;
}

NamedTensors copies(NamedTensors all, std::optional<TensorOptions> options = {}) {
  for (auto& entry : all) entry.second = entry.second.copy(options.value_or(entry.second.options()));
  return all;
}

/// The four outputs, in order.
using Outputs = std::vector<Tensor>;
using Function = std::function<Outputs(const NamedTensors&)>;

Function fused(const TttOptions& attributes) {
  return [attributes](NamedTensors x) -> Outputs {
    TttOptions options = attributes;
    options.context = {x["ctx_k"], x["ctx_v"], {x["ctx_lr0"], x["ctx_lr1"], x["ctx_lr2"]}};
    const auto [o, w] =
        ttt(x["q"], x["k"], x["v"], {x["w0"], x["w1"], x["w2"]}, {x["lr0"], x["lr1"], x["lr2"]}, options);
    return {o, w.w0, w.w1, w.w2};
  };
}

Tensor norm_over(const Tensor& x, const Axes& axes) { return sqrt(sum(square(x), axes, true)); }

NamedTensors part_of(NamedTensors x, Index start, Index stop) {
  for (const std::string& name : token_inputs) x[name] = slice(x[name], 1, start, stop);
  return x;
}

/// The same maths from basic ops, each of which rounds to the dtype.
Function composed(const TttOptions& options) {
  return [options](const NamedTensors& all) -> Outputs {
    std::vector<Tensor> w, targets, pieces;
    for (const std::string& name : weight_inputs) {
      w.push_back(all.at(name));
      targets.push_back(stop_gradient(norm_over(w.back(), {1})));
    }
    const auto update = [&](const NamedTensors& x, const std::string& prefix) {
      const Tensor k = x.at(prefix + "k"), v = x.at(prefix + "v");
      const Tensor a = matmul(k, w[0]), b = matmul(k, w[2]), c = matmul(v, transpose(w[1]));
      const auto scaled = [&](const char* name, const Tensor& term) {
        const Tensor& rate = x.at(prefix + name);
        return to(rate * to(term, rate.dtype()), k.dtype());
      };
      const std::array u{matmul(transpose(k), scaled("lr0", c * b * sigmoid(a) * (1 + a * sigmoid(-a)))),
                         matmul(transpose(scaled("lr1", silu(a) * b)), v),
                         matmul(transpose(k), scaled("lr2", c * silu(a)))};
      for (int i = 0; i < 3; ++i) {
        Tensor step = u[i] / (norm_over(u[i], {1, 2}) + 1e-7);
        for (Index n = 0; n < options.muon_steps; ++n) {
          const Tensor s = matmul(step, transpose(step));
          step = 3.4445 * step + matmul(-4.7750 * s + 2.0315 * matmul(s, s), step);
        }
        w[i] = (w[i] + step) * (targets[i] / (norm_over(w[i] + step, {1}) + 1e-5));
      }
    };
    if (all.contains("ctx_k")) update(all, "ctx_");
    const Index length = all.at("q").size(1);
    for (Index start = 0; start < length; start += options.chunk_size) {
      const NamedTensors x = part_of(all, start, std::min(start + options.chunk_size, length));
      if (!options.causal) update(x, "");
      pieces.push_back(matmul(silu(matmul(x.at("q"), w[0])) * matmul(x.at("q"), w[2]), w[1]));
      if (options.causal) update(x, "");
    }
    return {concat(pieces, 1), w[0], w[1], w[2]};
  };
}

using Loss = std::function<Tensor(const Outputs&)>;

/// The outputs' products with fixed random tensors.
Loss projection(const NamedTensors& x, const std::vector<int>& used = {0, 1, 2, 3}) {
  Outputs cotangents;
  for (const char* like : {"q", "w0", "w1", "w2"})
    cotangents.push_back(normal(x.at(like).shape(), x.at(like).options()));
  return [=](const Outputs& y) {
    Tensor total;
    for (const int i : used) {
      const Tensor term = sum(y[i] * cotangents[i].copy(y[i].options()));
      total = total.defined() ? total + term : term;
    }
    return total;
  };
}

/// The outputs under their names, and the gradients under those of the inputs; all in fp64 on the CPU.
NamedTensors solve(const Function& f, NamedTensors x, const Loss& loss) {
  for (auto& entry : x) entry.second = entry.second.detached().set_wants_grad();
  NamedTensors results;
  {
    Tape tape;
    const Outputs y = f(x);
    const Gradients gradients = tape.backward(loss(y));
    for (const auto& [name, leaf] : x) results[name] = gradients[leaf];
    for (int i = 0; i < 4; ++i) results[outputs[i]] = y[i].detached();
  }
  return copies(results, on_host);
}

void check_close(const NamedTensors& got, const NamedTensors& expected, double tolerance) {
  for (const auto& entry : expected) {
    INFO(entry.first);
    CHECK_LE(relative_error(got.at(entry.first), entry.second), tolerance);
  }
}

/// Holds the op to its fp64 run, and returns its results.
NamedTensors checked(const Kernel& kernel, const NamedTensors& x, const TttOptions& options, const Loss& loss) {
  NamedTensors got = solve(fused(options), x, loss);
  check_close(got, solve(fused(options), copies(x, on_host), loss), kernel.tolerance());
  return got;
}

double largest(const Tensor& x) { return max(abs(x)).item(); }
double distance(const Tensor& a, const Tensor& b) { return largest(a.copy(on_host) - b.copy(on_host)); }
double worst_error(const Tensor& got, const Tensor& expected) { return distance(got, expected) / largest(expected); }

DEVICE_TEST_CASE("ttt: fp32 gradients of a sum and of a squared error are within 5e-3") {
  const auto check_gradients = [&](Sizes sizes, Index chunk_size, const Loss& loss) {
    const NamedTensors x = draw({64, 64, {DType::fp32, device}}, sizes, true);
    const Function f = fused({.chunk_size = chunk_size});
    const NamedTensors got = solve(f, x, loss), expected = solve(f, copies(x, on_host), loss);
    for (const auto& entry : x) {
      INFO(text(entry.first, " with chunks of ", chunk_size));
      CHECK_LE(distance(got.at(entry.first), expected.at(entry.first)), 5e-3 * largest(expected.at(entry.first)));
    }
  };
  for (const Index chunk_size : {256, 64}) {
    check_gradients({128, 16, 8}, chunk_size, [](const Outputs& y) { return sum(y[0]); });
  }
  const Tensor target = normal({6, 96, 64});
  check_gradients({96, 12, 6}, 128, [&](const Outputs& y) { return mean(square(y[0] - target.copy(y[0].options()))); });
}

DEVICE_TEST_CASE("ttt: outputs are within 2e-3 in fp32, and in bf16 within 1.5 times the error of unfused ops") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const NamedTensors x = draw({64, 64, {dtype, device}}, {256, 32, 24}, true);
    for (const Index chunk_size : {256, 64}) {
      const TttOptions options{.chunk_size = chunk_size};
      const Outputs got = fused(options)(x), expected = fused(options)(copies(x, on_host));
      const Outputs unfused = dtype == DType::bf16 ? composed(options)(x) : Outputs();
      for (int i = 0; i < 4; ++i) {
        INFO(text(outputs[i], " in ", dtype, " with chunks of ", chunk_size));
        if (dtype == DType::bf16) {
          CHECK_LE(worst_error(got[i], expected[i]), 1.5 * worst_error(unfused[i], expected[i]));
        } else {
          CHECK_LE(i == 0 ? worst_error(got[i], expected[i]) : distance(got[i], expected[i]), 2e-3);
        }
      }
    }
  }
}

DEVICE_TEST_CASE("ttt: a token changes no output before it, and those of later chunks") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const NamedTensors x = draw({64, 64, {dtype, device}}, {160, 16, 4}, true), changed = copies(x);
    for (const char* name : {"q", "k", "v"}) {
      const Tensor token = changed.at(name).narrowed(1, 100, 1);
      assign(token, token + 1);
    }
    for (const bool causal : {true, false}) {
      const Function f = fused({.chunk_size = 32, .causal = causal});
      const Tensor a = f(x)[0], b = f(changed)[0];
      const auto moved = [&](Index first, Index count) {
        return distance(a.narrowed(1, first, count), b.narrowed(1, first, count));
      };
      CHECK(moved(0, 96) == 0);
      CHECK((moved(96, 4) == 0) == causal);
      CHECK(moved(100, 28) > 1e-3);
      CHECK(moved(128, 32) > 1e-3);
    }
  }
}

DEVICE_TEST_CASE("ttt equals the same maths composed from basic ops") {
  const bool exact = device == Device::cpu;
  const NamedTensors x = draw({10, 24, {exact ? DType::fp64 : DType::fp32, device}}, {50, 13});
  const Loss loss = projection(x);
  for (const TttOptions& options : {TttOptions{.chunk_size = 16},
                                    {.chunk_size = 10, .causal = false},
                                    {.chunk_size = 25, .muon_steps = 2},
                                    {.muon_steps = 5, .causal = false}}) {
    CAPTURE(options.chunk_size);
    const double tolerance = exact ? 1e-10 : options.muon_steps == 5 ? 1e-3 : 1e-4;
    check_close(solve(fused(options), x, loss), solve(composed(options), x, loss), tolerance);
  }
}

TEST_CASE("ttt: plain finite differences move the norm targets and miss dw, while gradcheck holds them and agrees") {
  const NamedTensors x = draw({6, 5, on_host}, {12, 4});
  const Function f = fused({.chunk_size = 4});
  const Loss loss = projection(x);
  const NamedTensors gradients = solve(f, x, loss);
  for (const auto& entry : x) {
    INFO(entry.first);
    const Tensor differences = empty(entry.second.shape(), on_host);
    for (Index i = 0; i < differences.numel(); ++i) {
      const auto loss_at = [&](double step) {
        NamedTensors nudged = x;
        (nudged[entry.first] = entry.second.copy()).mutable_data<double>()[i] += step;
        return loss(f(nudged)).item();
      };
      differences.mutable_data<double>()[i] = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7;
    }
    const double error = relative_error(gradients.at(entry.first), differences);
    CHECK((entry.first.starts_with('w') ? error > 0.1 : error < 1e-6));
  }
  const Report report = gradcheck([&] { return f(x); }, x);
  CHECK_EQ(report.failures(), std::string());
  CHECK(report.count(Status::pass) == std::ssize(x));
}

DEVICE_TEST_CASE("ttt: the reference cases are within 5e-5 in fp32") {
  for (const char* name : {"bidirectional_short", "causal_ctx_tail", "muon5", "zero_lr_zero_column"}) {
    const Case subject = load_case(text("tests/cases/ttt_", name, ".safetensors"), builtin_ops());
    const Report report = replay(subject, {device, DType::fp32}).report;
    CHECK(report.count(Status::pass) == std::ssize(subject.expected));
    for (const Finding& finding : report.findings) CHECK_LE(finding.error, 5e-5);
  }
}

DEVICE_TEST_CASE("ttt: a sequence split at a chunk's edge gives the same outputs and gradients") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {150, 9});
    const Loss loss = projection(x);
    for (const bool causal : {true, false}) {
      const Function whole = fused({.chunk_size = 32, .causal = causal});
      const Function split = [&](const NamedTensors& all) {
        const Outputs first = whole(part_of(all, 0, 64));
        NamedTensors rest = part_of(all, 64, 150);
        std::erase_if(rest, [](const auto& entry) { return entry.first.starts_with("ctx_"); });
        for (int i = 0; i < 3; ++i) rest[weight_inputs[i]] = first[i + 1];
        Outputs second = whole(rest);
        second[0] = concat({first[0], second[0]}, 1);
        return second;
      };
      check_close(solve(split, x, loss), solve(whole, x, loss), kernel.tolerance());
    }
  });
}

Tensor offsets_on(Device device, const std::vector<int>& offsets) {
  return tensor(offsets, {std::ssize(offsets)}, device);
}

DEVICE_TEST_CASE("ttt: each packed sequence gives what it gives alone") {
  const std::vector<int> offsets{0, 70, 70, 134, 139};
  for_each_kernel(device, [&](const Kernel& kernel) {
    for (const bool causal : {true, false}) {
      const NamedTensors x = draw(kernel, {150, causal ? 9 : 0});
      const Function alone = [&](const NamedTensors& all) {
        std::array<Outputs, 4> parts;
        for (std::size_t n = 0; n + 1 < offsets.size(); ++n) {
          const Outputs y = fused({.chunk_size = 32, .causal = causal})(part_of(all, offsets[n], offsets[n + 1]));
          for (int i = 0; i < 4; ++i) parts[i].push_back(y[i]);
        }
        return Outputs{pad(concat(parts[0], 1), 1, 0, 11), concat(parts[1], 0), concat(parts[2], 0),
                       concat(parts[3], 0)};
      };
      const Function packed = fused({.chunk_size = 32, .causal = causal, .cu_seqlens = offsets_on(device, offsets)});
      const Outputs like = alone(x);
      const Loss loss = projection({{"q", like[0]}, {"w0", like[1]}, {"w1", like[2]}, {"w2", like[3]}});
      check_close(solve(packed, x, loss), solve(alone, x, loss), kernel.tolerance());
    }
  });
}

DEVICE_TEST_CASE("ttt: NaN in a packed sequence stays in it") {
  for_each_kernel(device, [&](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {150}), poisoned = copies(x);
    for (const std::string& name : token_inputs) fill(poisoned.at(name).narrowed(1, 40, 50), NAN);
    const Function f = fused({.chunk_size = 32, .cu_seqlens = offsets_on(device, {0, 40, 90, 150})});
    const Loss loss = projection(x, {0});
    const NamedTensors clean = solve(f, x, loss), got = solve(f, poisoned, loss);
    for (const char* name : {"o", "q", "k", "v", "lr0"}) {
      CHECK(identical(got.at(name).narrowed(1, 0, 40), clean.at(name).narrowed(1, 0, 40)));
      CHECK(identical(got.at(name).narrowed(1, 90, 60), clean.at(name).narrowed(1, 90, 60)));
    }
  });
}

GPU_TEST_CASE("ttt: a graph follows the offsets that it is replayed with") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {150});
    const Tensor offsets = offsets_on(Device::cuda, {0, 10, 20, 30}), k = x.at("k").detached().set_wants_grad();
    const auto run = [&](const Tensor& result) {
      Tape tape;
      NamedTensors all = x;
      all["k"] = k;
      const Tensor o = fused({.chunk_size = 32, .cu_seqlens = offsets})(all)[0];
      const Tensor dk = tape.backward(sum(square(o)))[k];
      assign(result, o.detached() + to(dk, o.dtype()));
    };
    const Tensor replayed = x.at("q").copy(), eager = x.at("q").copy();
    run(replayed);
    const Graph graph([&] { run(replayed); });
    assign(offsets, offsets_on(Device::cuda, {0, 100, 100, 145}));
    graph.replay();
    run(eager);
    CHECK(identical(replayed, eager));
  });
}

DEVICE_TEST_CASE("ttt: gradients from a short last chunk reach the first chunk and the first weights") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {133});
    const NamedTensors got = checked(kernel, x, {}, [](const Outputs& y) { return sum(slice(y[0], 1, 128, 133)); });
    for (const char* name : {"k", "v", "lr0", "lr1", "lr2"}) {
      CHECK(largest(got.at(name).narrowed(1, 0, 64)) > 0);
      CHECK(largest(got.at(name).narrowed(1, 128, 5)) == 0);
    }
    for (const std::string& name : weight_inputs) CHECK(largest(got.at(name)) > 0);
  });
}

DEVICE_TEST_CASE("ttt: a short last chunk reads nothing past its end") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {70, 5}), poisoned = copies(x);
    for (const auto& entry : poisoned) fill(entry.second.narrowed(0, 1, 1), NAN);
    const Loss loss = projection(x);
    const NamedTensors clean = solve(fused({}), x, loss);
    for (const auto& entry : solve(fused({}), poisoned, loss)) {
      INFO(entry.first);
      CHECK(identical(entry.second.narrowed(0, 0, 1), clean.at(entry.first).narrowed(0, 0, 1)));
    }
  });
}

DEVICE_TEST_CASE("ttt: in one causal chunk, o ignores k, v and the rates") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {40, 6});
    const NamedTensors from_o = checked(kernel, x, {}, projection(x, {0}));
    const NamedTensors from_weights = checked(kernel, x, {}, projection(x, {1, 2, 3}));
    for (const std::string& name : token_inputs) {
      CHECK((largest(from_o.at(name)) > 0) == (name == "q"));
      CHECK((largest(from_weights.at(name)) > 0) == (name != "q"));
    }
  });
}

DEVICE_TEST_CASE("ttt: calls of one or two tokens give the right gradients to the weights") {
  for_each_kernel(device, [](const Kernel& kernel) {
    for (const Index length : {1, 2}) {
      const NamedTensors x = draw(kernel, {length});
      const Loss loss = projection(x);
      NamedTensors expected = solve(fused({}), copies(x, on_host), loss);
      for (const std::string& name : rate_inputs) expected.erase(name);  // they cancel
      check_close(solve(fused({}), x, loss), expected, kernel.tolerance());
    }
  });
}

DEVICE_TEST_CASE("ttt: an empty context is no context, and with no tokens only the context is learnt") {
  for_each_kernel(device, [](const Kernel& kernel) {
    NamedTensors x = draw(kernel, {0, 30});
    const Outputs after_context = fused({})(x);
    CHECK(after_context[0].numel() == 0);
    NamedTensors as_tokens{{"q", x["ctx_k"]}};
    for (auto& [name, tensor] : x) {
      if (name.starts_with('w')) as_tokens[name] = tensor;
      if (name.starts_with("ctx_")) as_tokens[name.substr(4)] = std::exchange(tensor, tensor.narrowed(1, 0, 0));
    }
    const Outputs after_tokens = fused({})(as_tokens), after_nothing = fused({})(x);
    for (int i = 0; i < 3; ++i) {
      CHECK(identical(after_context[i + 1], after_tokens[i + 1]));
      CHECK(identical(after_nothing[i + 1], x[weight_inputs[i]]));
    }
  });
}

DEVICE_TEST_CASE("ttt: a zero update still rescales, and its gradients are finite") {
  for_each_kernel(device, [](const Kernel& kernel) {
    NamedTensors x = draw(kernel, {100});
    for (const std::string& name : rate_inputs) fill(x[name], 0);
    x["w1"] = x["w1"] * 1e-5;  // so that the rescaling shows
    for (const Index muon_steps : {0, 5}) {
      const NamedTensors got = checked(kernel, x, {.muon_steps = muon_steps}, projection(x));
      CHECK(largest(got.at("k")) == 0);
      CHECK(largest(got.at("v")) == 0);
      CHECK(largest(got.at("lr1")) > 1e5);
      CHECK(largest(got.at("w1_out")) < 0.8 * largest(x["w1"]));
    }
  });
}

DEVICE_TEST_CASE("ttt: an update ignores the scale of its rates, until it is smaller than the epsilon") {
  for_each_kernel(device, [](const Kernel& kernel) {
    NamedTensors x = draw(kernel, {64});
    fill(x["lr0"].narrowed(1, 7, 1), 0);
    const NamedTensors got = checked(kernel, x, {}, projection(x));
    CHECK(largest(got.at("lr0").narrowed(1, 7, 1)) > 0);
    for (const std::string& name : rate_inputs) {
      const Tensor terms = x[name].copy(on_host) * got.at(name);
      CHECK_LE(largest(sum(terms, {1}) / sum(abs(terms), {1})), kernel.tolerance());
    }
    const auto moved_by = [&](double scale) {
      NamedTensors scaled = x;
      scaled["lr0"] = x["lr0"] * scale;
      return relative_error(fused({})(scaled)[1], x["w0"]);
    };
    CHECK(moved_by(1024) == doctest::Approx(moved_by(1)).epsilon(1e-3));
    CHECK(moved_by(1e-9) < 0.05 * moved_by(1));
  });
}

DEVICE_TEST_CASE("ttt: a zero column stays zero, and still gets a gradient") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const NamedTensors x = draw(kernel, {100, 8});
    for (int i = 0; i < 3; ++i) fill(x.at(weight_inputs[i]).narrowed(2, i, 1), 0);
    const NamedTensors got = checked(kernel, x, {}, projection(x));
    for (int i = 0; i < 3; ++i) {
      CHECK(largest(got.at(outputs[i + 1]).narrowed(2, i, 1)) == 0);
      CHECK(largest(got.at(weight_inputs[i]).narrowed(2, i, 1)) > 0);
    }
  });
}

DEVICE_TEST_CASE("ttt: past 16k tokens, results hold and a wrongly shaped rate is refused") {
  for_each_kernel(device, [](const Kernel& kernel) {
    NamedTensors x = draw(kernel, {.length = 16500, .batch = 1});
    checked(kernel, x, {.chunk_size = 4096}, projection(x));
    x["lr2"] = x["lr2"].narrowed(1, 0, 16384);
    CHECK_ERROR(fused({})(x), "lr2 must have shape", "16500", "16384");
  });
}

LARGE_TEST_CASE("ttt: more than 65,535 sequences") {
  for (const Kernel& kernel : {Kernel{12, 9, {DType::fp32, Device::cuda}}, on_chip}) {
    constexpr Index others = 66'000;
    const NamedTensors crowd = draw(kernel, {.length = 6, .batch = others}), x = draw(kernel, {.length = 6});
    const Function alone = fused({.chunk_size = 4}), behind_the_crowd = [&](NamedTensors all) {
      for (auto& [name, input] : all) input = concat({crowd.at(name), input}, 0);
      Outputs y = alone(all);
      for (Tensor& output : y) output = slice(output, 0, others, output.size(0));
      return y;
    };
    const Loss loss = projection(x);
    check_close(solve(behind_the_crowd, x, loss), solve(alone, copies(x, on_host), loss), kernel.tolerance());
  }
}

DEVICE_TEST_CASE("ttt: a narrow rate and a mixed dtype are refused by name") {
  for (const auto& wrong : {std::pair{"lr1", DType::bf16}, {"ctx_lr0", DType::bf16}, {"w2", DType::fp32}}) {
    NamedTensors x = draw({4, 4, {DType::bf16, device}}, {3, 2});
    x[wrong.first] = x[wrong.first].copy({wrong.second, device});
    CHECK_ERROR(fused({})(x), "ttt", wrong.first);
  }
}

GPU_TEST_CASE("races: ttt on chip") {
  const NamedTensors x = draw(on_chip, {300, 70});
  checked(on_chip, x, {.chunk_size = 140}, projection(x));
  checked(on_chip, x, {.chunk_size = 60, .causal = false}, projection(x));
  const TttOptions packed{.chunk_size = 70, .cu_seqlens = offsets_on(Device::cuda, {0, 150, 150, 280})};
  CHECK(std::isfinite(largest(solve(fused(packed), x, projection(x, {0})).at("w0"))));
  const NamedTensors small = draw(small_heads, {100, 9});
  checked(small_heads, small, {.chunk_size = 70}, projection(small));
}

GPU_TEST_CASE("races: ttt with large heads") {  // one chunk, since cuBLASLt is very slow under racecheck
  const NamedTensors x = draw(large_heads, {.length = 130, .batch = 67});  // a warpgroup takes two tiles
  checked(large_heads, x, {.chunk_size = 130, .causal = false}, projection(x));
}

}  // namespace
}  // namespace pb
