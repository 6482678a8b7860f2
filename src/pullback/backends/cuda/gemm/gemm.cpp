// cuBLASLt is column-major, and a row-major matrix is its column-major transpose. So c = a b is asked for as
// c^T = b^T a^T: our b is its A, and our a its B.
#include <cublasLt.h>
#include <pullback/autograd/kernel_run.h>
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/autotune.h>
#include <pullback/backends/cuda/gemm/fp8.h>
#include <pullback/core/settings.h>

#include <bit>
#include <mutex>
#include <optional>

namespace pb::cuda {
namespace {

constexpr Index most_workspace = Index{32} << 20;  // what NVIDIA recommends for Hopper
constexpr Index best_alignment = 256;
// Some kernels put the batch, or tiles of as few as 8 rows, on a grid axis that stops at 65,535.
constexpr Index largest_batch = 1 << 15, most_rows = 1 << 18;

constexpr int most_candidates = 8;
constexpr Index calls_before_tuning = 1024;  // autotuning takes about 50 runs
constexpr double tiny_flop = 0x1p24, small_flop = 0x1p33, huge_flop = 0x1p42;
constexpr std::size_t largest_tuned_addend = std::size_t{512} << 20;

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) fail<OutOfMemory>("out of memory on cuda, inside cuBLASLt");
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed: ", cublasLtGetStatusString(status));
}

cublasLtHandle_t handle() {
  static cublasLtHandle_t instance = [] {
    cublasLtHandle_t made = nullptr;
    check_blas(cublasLtCreate(&made));
    return made;
  }();
  return instance;
}

/// A batch of matrices as cuBLASLt sees it stored.
struct Stored {
  Index rows, cols, leading, batch_stride;
  cudaDataType_t type;
  cublasOperation_t operation;
  std::uint32_t alignment;
  auto operator<=>(const Stored&) const = default;
};

/// All that the choice of algorithm depends on.
struct Problem {
  Stored a, b, c;
  std::int32_t batch;
  cublasComputeType_t compute;
  std::uint32_t bias_alignment;  // 0 with no bias. The heuristic takes it from the pointer that it is shown.
  bool accumulate;
  bool scales_rows = false;  // of fp8 operands
  auto operator<=>(const Problem&) const = default;
};

/// The distance between the rows of [batch, rows, cols], if it is row-major; else 0.
Index row_distance(const Tensor& x) {
  if (x.size(2) > 1 && x.stride(2) != 1) return 0;
  if (x.size(1) == 1) return x.size(2);
  return x.stride(1) >= x.size(2) ? x.stride(1) : 0;
}

/// Of x's address, and of any number of steps of that many bytes from it.
std::uint32_t alignment_of(const Tensor& x, Index step = 0) {
  const auto address = reinterpret_cast<std::uintptr_t>(x.address());
  return 1U << std::countr_zero(address | static_cast<std::uintptr_t>(step | best_alignment));
}

cudaDataType_t type_of(DType dtype) {
  if (dtype == DType::uint8) return CUDA_R_8F_E4M3;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

Stored stored(const Tensor& x) {
  const bool row_major = row_distance(x) != 0;
  const Tensor rows = row_major ? x : x.transposed();
  const Index leading = row_distance(rows), batch_stride = x.size(0) > 1 ? x.stride(0) : 0;
  return {.rows = rows.size(2),
          .cols = rows.size(1),
          .leading = leading,
          .batch_stride = batch_stride,
          .type = type_of(x.dtype()),
          .operation = row_major ? CUBLAS_OP_N : CUBLAS_OP_T,
          .alignment = alignment_of(x, (leading | batch_stride) * size_of(x.dtype()))};
}

/// [batch, rows, cols] with one contiguous matrix axis: a view if there is one.
Tensor as_batch(const Tensor& x) {
  const Tensor batch = x.reshaped({x.numel() / (x.size(-2) * x.size(-1)), x.size(-2), x.size(-1)});
  return row_distance(batch) != 0 || row_distance(batch.transposed()) != 0 ? batch : batch.copy();
}

/// Built for each call, in place: that costs no allocation, and threads share nothing that changes.
struct Descriptors : Pinned {
  Descriptors(const Problem& problem, const void* bias) {
    check_blas(cublasLtMatmulDescInit(&matmul, problem.compute, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem.b.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem.a.operation);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, bias != nullptr ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    describe(a, problem.a, problem.batch);
    describe(b, problem.b, problem.batch);
    describe(c, problem.c, problem.batch);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, const T& value) {
    check_blas(cublasLtMatmulDescSetAttribute(&matmul, attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Stored& x, std::int32_t batch) {
    check_blas(cublasLtMatrixLayoutInit(&layout, x.type, static_cast<std::uint64_t>(x.rows),
                                        static_cast<std::uint64_t>(x.cols), x.leading));
    if (batch == 1) return;
    check_blas(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
    check_blas(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &x.batch_stride,
                                                sizeof(Index)));
  }

  cublasLtMatmulDescOpaque_t matmul{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, c{};
};

using Algorithm = cublasLtMatmulHeuristicResult_t;

/// The heuristic's best, in its order. Empty if cuBLASLt has no kernel for the problem.
std::vector<Algorithm> suggestions(const Problem& problem, Descriptors& d, int most) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_blas(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace);
  // The other schemes for a split K add their parts in the output's dtype.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.b.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.a.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.c.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.c.alignment);

  std::vector<Algorithm> best(static_cast<std::size_t>(most));
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle(), &d.matmul, &d.b, &d.a, &d.c, &d.c, &preference,
                                                               most, best.data(), &found);
  const bool refuses_scales = problem.scales_rows && status == CUBLAS_STATUS_INVALID_VALUE;
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && !refuses_scales) check_blas(status);
  best.resize(static_cast<std::size_t>(found));
  std::erase_if(best, [](const Algorithm& algorithm) { return algorithm.state != CUBLAS_STATUS_SUCCESS; });
  return best;
}

class Workspace {
 public:
  // An allocator promises only 16-byte alignment.
  explicit Workspace(std::size_t bytes)
      : memory_(empty({bytes > 0 ? static_cast<Index>(bytes) + best_alignment : 0}, {DType::uint8, Device::cuda})),
        start_(memory_.address()) {
    auto space = static_cast<std::size_t>(memory_.bytes());
    std::align(best_alignment, bytes, start_, space);
  }
  void* start() const { return start_; }

 private:
  Tensor memory_;
  void* start_;
};

/// One call.
struct Product {
  Stream stream;
  const Problem& problem;
  Descriptors& d;
  const Tensor &c, &a, &b;
  float scale;
  const Tensor& start;  ///< What the product is added to, if that is not c. It has the layout of c.

  cublasStatus_t queue(const Algorithm& algorithm, const Workspace& workspace) const {
    const float beta = problem.accumulate ? 1 : 0;
    const void* from = (start.defined() ? start : c).address();
    return cublasLtMatmul(handle(), &d.matmul, &scale, b.address(), &d.b, a.address(), &d.a, &beta, from, &d.c,
                          c.address(), &d.c, &algorithm.algo, workspace.start(), algorithm.workspaceSize, stream);
  }

  double flop() const { return 2 * static_cast<double>(c.numel()) * static_cast<double>(a.cols()); }

  /// The memory that the product adds to in place, from c's first element to its last.
  std::span<std::byte> addend() const {
    if (!problem.accumulate || start.defined()) return {};
    Index last = 0;
    for (int axis = 0; axis < 3; ++axis) last += (c.size(axis) - 1) * c.stride(axis);
    return {static_cast<std::byte*>(c.address()), static_cast<std::size_t>((last + 1) * size_of(c.dtype()))};
  }
};

/// Runs the product many times, in place, and leaves what it is to be added to as it was.
Algorithm fastest(const Product& product, const Algorithm& suggested) {
  std::vector<Algorithm> candidates{suggested};
  for (const Algorithm& other : suggestions(product.problem, product.d, most_candidates)) {
    if (!std::ranges::equal(other.algo.data, suggested.algo.data)) candidates.push_back(other);
  }
  if (candidates.size() == 1) return suggested;
  std::optional<Workspace> workspace;
  try {
    workspace.emplace(std::ranges::max(candidates, {}, &Algorithm::workspaceSize).workspaceSize);
  } catch (const OutOfMemory&) {
    return suggested;
  }
  const auto queue = [&](std::size_t i) {
    const cublasStatus_t status = product.queue(candidates[i], *workspace);
    if (i == 0) check_blas(status);
    if (status != CUBLAS_STATUS_SUCCESS) cudaGetLastError();  // so that the next launch does not find it
    return status == CUBLAS_STATUS_SUCCESS;
  };
  const int repeats = product.flop() < small_flop ? 4 : 1;
  return candidates[autotune(product.stream, {candidates.size(), queue, repeats, product.addend()})];
}

struct Plan {
  std::optional<Algorithm> suggested, tuned;
  Index calls = 0;
};

/// A training step repeats, and may be captured after one run, so its products are tuned at first sight. Any other must
/// first recur often enough to pay for that: evaluation and prompts bring new shapes all the time. It must
/// also be large, since autotuning finds its operands in the cache, where a generated token never finds the weights.
bool should_autotune(const Product& product, const Plan& plan) {
  const double flop = product.flop();
  const bool pays = detail::is_training() ? flop >= tiny_flop : flop >= small_flop && plan.calls > calls_before_tuning;
  return pays && flop <= huge_flop && product.addend().size() <= largest_tuned_addend && may_autotune(product.stream);
}

/// Empty if cuBLASLt has no kernel for the product.
std::optional<Algorithm> choose_algorithm(const Product& product) {
  static std::mutex mutex;
  static auto* const plans = new std::map<Problem, Plan>;
  std::unique_lock lock(mutex);
  auto found = plans->find(product.problem);
  if (found == plans->end()) {
    if (plans->size() >= 1 << 14) plans->clear();  // ever-changing lengths must not grow it for ever
    const std::vector<Algorithm> best = suggestions(product.problem, product.d, 1);
    found = plans->emplace(product.problem, best.empty() ? Plan{} : Plan{.suggested = best[0]}).first;
  }
  ++found->second.calls;
  const Plan plan = found->second;
  lock.unlock();

  if (!plan.suggested || deterministic()) return plan.suggested;
  if (plan.tuned) return plan.tuned;
  if (!should_autotune(product, plan)) return plan.suggested;
  const Algorithm chosen = fastest(product, *plan.suggested);
  lock.lock();
  (*plans)[product.problem] = {plan.suggested, chosen};
  return chosen;
}

/// As in `Fp8Matrix`. Where a has scales, cuBLASLt reads one for each row of a and each column of b.
struct Fp8Scales {
  const float *a = nullptr, *b = nullptr;

  /// False if this cuBLASLt cannot scale rows.
  bool describe(Descriptors& d) const {
    if (b != nullptr) d.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b);
    if (a == nullptr) return true;
#if CUBLAS_VERSION >= 120900
    if (cublasLtGetVersion() >= 120900) {
      d.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a);
      for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
        d.set(mode, std::int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F});
      return true;
    }
#endif
    return false;
  }
};

/// All three are batches. False if cuBLASLt has no kernel for them.
bool try_multiply(Stream stream, const Tensor& c, const Tensor& a, const Tensor& b, const GemmOptions& options,
                  const Fp8Scales& scales = {}) {
  const Tensor& start = options.addend;
  const void* bias = options.bias.defined() ? options.bias.address() : nullptr;
  Stored result = stored(c);
  if (start.defined()) result.alignment = std::min(result.alignment, alignment_of(start));
  const Problem problem{stored(a),
                        stored(b),
                        result,
                        static_cast<std::int32_t>(c.size(0)),
                        a.dtype() == DType::fp32 && tf32_allowed() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                        bias != nullptr ? alignment_of(options.bias) : 0,
                        options.accumulate || start.defined(),
                        scales.a != nullptr};
  Descriptors d(problem, bias);
  if (!scales.describe(d)) return false;
  const Product product{stream, problem, d, c, a, b, static_cast<float>(options.scale), start};
  const std::optional<Algorithm> algorithm = choose_algorithm(product);
  if (!algorithm) return false;
  check_blas(product.queue(*algorithm, Workspace(algorithm->workspaceSize)));
  return true;
}

/// Leaves in c all that the product is to be added to.
void start_from_bias(const Tensor& c, const GemmOptions& options) {
  Backend& device = backend(Device::cuda);
  const bool adds = options.accumulate || options.addend.defined();
  if (options.addend.defined()) device.copy(c, options.addend);
  if (!options.bias.defined()) return adds ? void() : device.fill(c, 0);
  if (!adds) return device.copy(c, options.bias.expanded(c.shape()));
  const std::array terms{c.copy(), options.bias.expanded(c.shape()).copy()};
  device.add(terms[0], terms);
  device.copy(c, terms[0]);
}

/// All three are batches.
void multiply(Stream stream, const Tensor& c, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  if (try_multiply(stream, c, a, b, options)) return;
  // The bias epilogue does not exist for every alignment, but the plain product does.
  start_from_bias(c, options);
  require(try_multiply(stream, c, a.copy(), b.copy(), {.accumulate = true, .scale = options.scale}),
          "cuBLASLt has no kernel for the product of ", a, " and ", b);
}

/// Up to `most` items of an axis, from `first`.
Tensor part(const Tensor& x, int axis, Index first, Index most) {
  return x.size(axis) <= most ? x : x.narrowed(axis, first, std::min(most, x.size(axis) - first));
}

}  // namespace

void gemm(Stream stream, const Buffer& c, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  if (c.numel() == 0) return;
  if (a.cols() == 0) return start_from_bias(c, options);
  const Tensor all_c = as_batch(c), all_a = as_batch(a), all_b = as_batch(b);
  GemmOptions own = options;
  for (Index first = 0; first < all_c.size(0); first += largest_batch) {
    const auto batch = [&](const Tensor& x) { return part(x, 0, first, largest_batch); };
    for (Index top = 0; top < all_c.size(1); top += most_rows) {
      const auto rows = [&](const Tensor& x) { return part(batch(x), 1, top, most_rows); };
      if (own.addend.defined()) own.addend = rows(as_batch(options.addend));
      multiply(stream, rows(all_c), rows(all_a), batch(all_b), own);
    }
  }
}

bool try_cublas_fp8(Stream stream, const Buffer& c, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias) {
  const Tensor all_c = as_batch(c), all_a = as_batch(a.bytes), all_b = as_batch(b.bytes).transposed();
  for (Index top = 0; top < c.rows(); top += most_rows) {
    const Fp8Scales scales{a.scales.defined() ? a.scales.data<float>() + top : nullptr, b.scales.data<float>()};
    const auto rows = [&](const Tensor& x) { return part(x, 1, top, most_rows); };
    if (!try_multiply(stream, rows(all_c), rows(all_a), all_b, {.bias = bias}, scales)) return false;
  }
  return true;
}

}  // namespace pb::cuda
