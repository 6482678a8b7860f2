// cuBLASLt is column-major, and a row-major matrix is its column-major transpose. So c = a b is asked for as
// c^T = b^T a^T: our b is its A, and our a its B.
#include <cublasLt.h>
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/settings.h>

#include <bit>
#include <mutex>
#include <optional>

namespace pb::cuda {
namespace {

constexpr Index most_workspace = Index{32} << 20;  // what NVIDIA recommends for Hopper
constexpr Index best_alignment = 256;
constexpr Index largest_batch = 1 << 15;  // some kernels put the batch on a grid axis that stops at 65,535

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
  cublasLtEpilogue_t epilogue;
  auto operator<=>(const Problem&) const = default;
};

/// The distance between the rows of [batch, rows, cols], if it is row-major; else 0.
Index row_distance(const Tensor& x) {
  if (x.size(2) > 1 && x.stride(2) != 1) return 0;
  if (x.size(1) == 1) return x.size(2);
  return x.stride(1) >= x.size(2) ? x.stride(1) : 0;
}

Stored stored(const Tensor& x) {
  const bool row_major = row_distance(x) != 0;
  const Tensor rows = row_major ? x : x.transposed();
  const Index leading = row_distance(rows), batch_stride = x.size(0) > 1 ? x.stride(0) : 0;
  const auto steps = static_cast<std::uintptr_t>(((leading | batch_stride) * size_of(x.dtype())) | best_alignment);
  return {.rows = rows.size(2),
          .cols = rows.size(1),
          .leading = leading,
          .batch_stride = batch_stride,
          .type = x.dtype() == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F,
          .operation = row_major ? CUBLAS_OP_N : CUBLAS_OP_T,
          .alignment = 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(x.address()) | steps)};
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
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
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

/// Empty if cuBLASLt has no kernel for the problem.
using Plan = std::optional<cublasLtMatmulHeuristicResult_t>;

Plan make_plan(const Problem& problem, Descriptors& d) {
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

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle(), &d.matmul, &d.b, &d.a, &d.c, &d.c, &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status);
  return found > 0 ? Plan(best) : std::nullopt;
}

Plan cached_plan(const Problem& problem, Descriptors& descriptors) {
  static std::mutex mutex;
  static auto* const plans = new std::map<Problem, Plan>;
  const std::lock_guard lock(mutex);
  if (const auto found = plans->find(problem); found != plans->end()) return found->second;
  if (plans->size() >= 1 << 14) plans->clear();  // ever-changing lengths must not grow it for ever
  return (*plans)[problem] = make_plan(problem, descriptors);
}

/// All three are batches. False if cuBLASLt has no kernel for them.
bool try_multiply(Stream stream, const Tensor& c, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  const void* bias = options.bias.defined() ? options.bias.address() : nullptr;
  const Problem problem{stored(a),
                        stored(b),
                        stored(c),
                        static_cast<std::int32_t>(c.size(0)),
                        a.dtype() == DType::fp32 && tf32_allowed() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                        bias != nullptr ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT};
  Descriptors d(problem, bias);
  const Plan plan = cached_plan(problem, d);
  if (!plan) return false;

  // An allocator promises only 16-byte alignment.
  const auto needed = static_cast<Index>(plan->workspaceSize);
  const Tensor scratch = empty({needed > 0 ? needed + best_alignment : 0}, c.options(DType::uint8));
  void* workspace = scratch.address();
  auto space = static_cast<std::size_t>(scratch.bytes());
  std::align(best_alignment, plan->workspaceSize, workspace, space);

  const float alpha = static_cast<float>(options.scale), beta = options.accumulate ? 1 : 0;
  check_blas(cublasLtMatmul(handle(), &d.matmul, &alpha, b.address(), &d.b, a.address(), &d.a, &beta, c.address(), &d.c,
                            c.address(), &d.c, &plan->algo, workspace, plan->workspaceSize, stream));
  return true;
}

/// Leaves in c all that the product is to be added to.
void start_from_bias(const Tensor& c, const GemmOptions& options) {
  Backend& device = backend(Device::cuda);
  if (!options.bias.defined()) return options.accumulate ? void() : device.fill(c, 0);
  if (!options.accumulate) return device.copy(c, options.bias.expanded(c.shape()));
  const std::array terms{c.copy(), options.bias.expanded(c.shape()).copy()};
  device.add(terms[0], terms);
  device.copy(c, terms[0]);
}

}  // namespace

void gemm(Stream stream, const Buffer& c, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  if (c.numel() == 0) return;
  if (a.cols() == 0) return start_from_bias(c, options);
  const Tensor all_c = as_batch(c), all_a = as_batch(a), all_b = as_batch(b);
  for (Index first = 0; first < all_c.size(0); first += largest_batch) {
    const auto part = [&](const Tensor& x) { return x.narrowed(0, first, std::min(largest_batch, x.size(0) - first)); };
    if (try_multiply(stream, part(all_c), part(all_a), part(all_b), options)) continue;
    // The bias epilogue does not exist for every alignment, but the plain product does.
    start_from_bias(part(all_c), options);
    require(try_multiply(stream, part(all_c), part(all_a).copy(), part(all_b).copy(),
                         {.accumulate = true, .scale = options.scale}),
            "cuBLASLt has no kernel for the product of ", a, " and ", b);
  }
}

}  // namespace pb::cuda
