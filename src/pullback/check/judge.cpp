#include <pullback/backends/cpu/parallel.h>
#include <pullback/check/judge.h>

#include <cmath>

namespace pb {
namespace {

using detail::failure;
using detail::rounded;
using detail::unravel;

constexpr double negligible = 1e-30;

// A row may be `row_slack` times as wrong as the whole tensor, since it averages over fewer roundings. A small row
// inherits the rounding of the terms that made it, so it is measured against its neighbours or against a share of the
// typical row if they are larger. Neighbours matter where sizes drift along the tensor, as in causal attention.
constexpr double row_slack = 5, typical_share = 0.1;
constexpr Index neighbours = 16;

// However small a row is, rounding does not clear all of a long one unless it is at the level of underflow.
constexpr Index long_row = 16;
constexpr double underflow_share = 1e-4;

Tensor on_host(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype && tensor.device() == Device::cpu && tensor.is_dense()
             ? tensor
             : tensor.copy({dtype, Device::cpu});
}

/// 0 for equal infinities, and infinite for NaN.
double distance(double a, double b) {
  if (a == b || (std::abs(a) < negligible && std::abs(b) < negligible)) return 0;
  return std::isnan(a - b) ? HUGE_VAL : std::abs(a - b);
}

double ratio(double error, double size) { return error == 0 ? 0 : error / size; }

/// Two tensors of one shape, in fp64. Each element of a vector counts as a row.
class Pair {
 public:
  Pair(const Tensor& got, const Tensor& expected)
      : got_(on_host(got, DType::fp64)),
        expected_(on_host(expected, DType::fp64)),
        a_(got_.data<double>()),
        b_(expected_.data<double>()),
        count_(got.numel()),
        cols_(got.rank() < 2 ? 1 : got.cols()),
        rows_(count_ / cols_) {}

  Finding elementwise(Sample::Elementwise bound) const {
    const auto excess = [&](Index i) {
      const double gap = distance(a_[i], b_[i]);
      return std::isinf(gap) ? gap : ratio(gap, bound.atol + (b_[i] == 0 ? 0 : bound.rtol * std::abs(b_[i])));
    };
    const Index i = worst(0, count_, excess);
    const bool exact = bound.atol == 0 && bound.rtol == 0;
    Finding found{.error = distance(a_[i], b_[i]), .tolerance = bound.atol};
    if (found.error > 0) found.tolerance += bound.rtol * std::abs(b_[i]);
    if (excess(i) > 1) {
      found.status = Status::fail;
      found.detail = text(exact ? "must be exact" : "outside the elementwise bound", "; worst ", element(i));
    }
    return found;
  }

  /// `terms` may be null.
  Finding in_norm(const Criteria& criteria, const double* terms) const {
    const std::vector<Row> rows = sum_rows(criteria.term_size, terms);
    Row all;
    for (const Row& row : rows) all.error += row.error, all.size += row.size;
    if (std::isinf(all.error)) return failure(worst_element(0, count_));

    Finding found{.error = std::sqrt(ratio(all.error, all.size)), .tolerance = criteria.tolerance};
    if (found.error > criteria.tolerance) {
      found.detail = text("relative error ", rounded(found.error), " exceeds ", rounded(criteria.tolerance), "; ",
                          worst_element(0, count_));
    } else if (found.error > 0) {
      found.detail = wrong_row(rows, all.size / static_cast<double>(rows_), row_slack * criteria.tolerance, criteria);
    }
    found.status = found.detail.empty() ? Status::pass : Status::fail;
    return found;
  }

  /// What is wrong with the structural zeros, if anything.
  std::string stray_value(const std::function<Tensor()>& tainted) const {
    const auto stray = [&](Index i) { return b_[i] == 0 ? distance(a_[i], 0) : 0; };
    if (!tainted || stray(worst(0, count_, stray)) == 0) return {};
    const Tensor probe = tainted();
    if (!probe.defined()) return {};
    const std::vector<double> marks = probe.to_vector();
    const auto structural = [&](Index i) { return marks[static_cast<std::size_t>(i)] == 0 ? stray(i) : 0; };
    const Index i = worst(0, count_, structural);
    return structural(i) > 0 ? "a structural zero must be exact; worst " + element(i) : "";
  }

 private:
  /// Sums of squares.
  struct Row {
    double error = 0, size = 0;
  };

  template <class Badness>
  static Index worst(Index begin, Index end, const Badness& badness) {
    Index found = begin;
    double most = 0;
    for (Index i = begin; i < end; ++i) {
      if (const double bad = badness(i); bad > most) found = i, most = bad;
    }
    return found;
  }

  std::string element(Index i) const {
    const int digits = distance(a_[i], b_[i]) < 1e-4 * std::abs(b_[i]) ? 12 : 6;
    return text("element ", unravel(i, got_.shape()), " is ", rounded(a_[i], digits), ", expected ",
                rounded(b_[i], digits));
  }

  std::string worst_element(Index begin, Index end) const {
    return "worst " + element(worst(begin, end, [&](Index i) { return distance(a_[i], b_[i]); }));
  }

  std::vector<Row> sum_rows(double term_size, const double* terms) const {
    std::vector<Row> rows(static_cast<std::size_t>(rows_));
    cpu::parallel_for(rows_, cpu::row_grain(cols_), [&](Index begin, Index end) {
      for (Index r = begin; r < end; ++r) {
        Row row;
        double of_terms = 0;
        for (Index i = r * cols_; i < (r + 1) * cols_; ++i) {
          const double gap = distance(a_[i], b_[i]);
          row.error += gap * gap;
          if (std::isfinite(b_[i])) row.size += b_[i] * b_[i];
          if (terms != nullptr && std::isfinite(terms[i])) of_terms += terms[i] * terms[i];
        }
        row.size = std::max({row.size, of_terms, term_size * term_size * static_cast<double>(cols_)});
        rows[static_cast<std::size_t>(r)] = row;
      }
    });
    return rows;
  }

  bool is_lost(Index r, double typical) const {
    const double *got = a_ + r * cols_, *expected = b_ + r * cols_;
    if (cols_ < long_row || std::any_of(got, got + cols_, [](double v) { return v != 0; })) return false;
    const double level = std::max(underflow_share * std::sqrt(typical / static_cast<double>(cols_)), negligible);
    return 2 * std::count_if(expected, expected + cols_, [&](double v) { return std::abs(v) > level; }) > cols_;
  }

  std::string wrong_row(std::span<const Row> rows, double typical, double bound, const Criteria& criteria) const {
    const auto row_error = [&](Index r) {
      const Row& row = rows[static_cast<std::size_t>(r)];
      const double size = std::max(row.size, typical_share * typical_share * typical);
      if (row.error <= bound * bound * size) return 0.0;
      const Index first = std::max<Index>(r - neighbours, 0), last = std::min(r + neighbours + 1, rows_);
      double nearby = 0;
      for (Index n = first; n < last; ++n) nearby += rows[static_cast<std::size_t>(n)].size;
      return std::sqrt(row.error / std::max(size, nearby / static_cast<double>(last - first)));
    };
    const auto describe = [&](Index r, const std::string& fault) {
      const Shape leading = got_.rank() < 2 ? got_.shape() : got_.shape().slice(0, got_.rank() - 1);
      return text("row ", unravel(r, leading), fault, "; its ", worst_element(r * cols_, (r + 1) * cols_));
    };
    if (const Index r = worst(0, rows_, row_error); row_error(r) > bound) {
      return describe(r, text(" has a relative error of ", rounded(row_error(r)), ", above ", rounded(bound)));
    }
    for (Index r = 0; r < rows_ && criteria.term_size == 0; ++r) {
      if (is_lost(r, typical)) return describe(r, " is all zeros");
    }
    return {};
  }

  Tensor got_, expected_;
  const double *a_, *b_;
  Index count_, cols_, rows_;
};

/// The first element whose bytes differ, or -1. Both are dense, on the host and of one dtype.
Index first_difference(const Tensor& a, const Tensor& b) {
  const auto *x = static_cast<const char*>(a.address()), *y = static_cast<const char*>(b.address());
  if (a.numel() == 0 || std::memcmp(x, y, static_cast<std::size_t>(a.bytes())) == 0) return -1;
  return (std::mismatch(x, x + a.bytes(), y).first - x) / size_of(a.dtype());
}

Finding first_difference_as(DType dtype, const Tensor& got, const Tensor& expected) {
  const Tensor a = on_host(got, dtype), b = on_host(expected, dtype);
  const Index i = first_difference(a, b);
  if (i < 0) return {};
  const auto value = [i](const Tensor& all) {
    const Tensor one = all.view({}, {}, i);
    return is_float(one.dtype()) ? text(one.item()) : text(one.item<Index>());
  };
  return failure(text("element ", unravel(i, a.shape()), " is ", value(a), ", expected ", value(b)));
}

}  // namespace

Finding judge(const Tensor& got, const Tensor& expected, const Criteria& criteria) {
  if (got.shape() != expected.shape()) return failure(text("expected shape ", expected.shape(), ", got ", got));
  if (got.numel() == 0) return {.tolerance = criteria.tolerance};
  if (!is_float(got.dtype())) {
    return is_float(expected.dtype()) ? Pair(got, expected).elementwise({})
                                      : first_difference_as(DType::int64, got, expected);
  }
  if (criteria.elementwise) return Pair(got, on_host(expected, got.dtype())).elementwise(*criteria.elementwise);

  const Pair pair(got, expected);
  const Finding plain = pair.in_norm({.tolerance = criteria.tolerance}, nullptr);
  Finding found = plain.status == Status::fail && criteria.term_size > 0 ? pair.in_norm(criteria, nullptr) : plain;
  if (found.status == Status::fail && criteria.terms) {
    if (const Tensor terms = criteria.terms(); terms.defined()) {
      const Finding again = pair.in_norm(criteria, on_host(terms, DType::fp64).data<double>());
      if (again.status == Status::pass) found = again;
    }
  }
  if (found.status == Status::pass && found.error > 0) {
    found.detail = pair.stray_value(criteria.tainted);
    if (!found.detail.empty()) found.status = Status::fail;
  }
  if (found.status == Status::pass && plain.status == Status::fail) detail::note_cancellation(found, plain);
  found.tolerance = criteria.tolerance;
  return found;
}

Finding judge_bits(const Tensor& got, const Tensor& expected) {
  if (got.shape() != expected.shape() || got.dtype() != expected.dtype()) {
    return failure(text("expected ", expected, ", got ", got));
  }
  return first_difference_as(got.dtype(), got, expected);
}

Finding detail::failure(std::string what, std::string tensor) {
  return {.tensor = std::move(tensor), .status = Status::fail, .error = HUGE_VAL, .detail = std::move(what)};
}

double detail::root_mean_square(const std::vector<double>& values) {
  double squares = 0;
  for (const double value : values) squares += std::isfinite(value) ? value * value : 0;
  return values.empty() ? 0 : std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace pb
