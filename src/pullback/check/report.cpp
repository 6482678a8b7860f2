#include <pullback/check/report.h>

#include <charconv>
#include <cmath>

namespace pb {

Index Report::count(Status status) const {
  return std::count_if(findings.begin(), findings.end(), [&](const Finding& f) { return f.status == status; });
}

std::string Report::failures() const {
  std::string all;
  for (const Finding& finding : findings) {
    if (finding.status == Status::fail) all += text(finding, '\n');
  }
  return all;
}

std::string verdict(const Finding& f) { return text(f.status, f.status == Status::pass && f.by_terms ? "*" : ""); }

std::string to_string(const Finding& f) {
  std::string all =
      text(verdict(f), ' ', f.op, f.op.empty() ? "" : ": ", f.check, " on ", f.options.device, " in ", f.options.dtype);
  if (f.options.device == Device::cuda) all += text(" (", f.path, " kernels)");
  if (!f.sample.empty()) all += text(", sample \"", f.sample, '"');
  all += text(", seed ", f.seed);
  if (!f.detail.empty()) all += text("\n  ", f.tensor, f.tensor.empty() ? "" : ": ", f.detail);
  if (!f.case_file.empty()) all += text("\n  saved for `replay` as ", f.case_file.string());
  return all;
}

void detail::note_cancellation(Finding& found, const Finding& plain) {
  found.by_terms = true;
  found.detail = "only against its cancelling terms; without them, " + plain.detail.substr(0, plain.detail.find(';'));
}

std::string detail::rounded(double value, int digits) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> buffer{};
  const auto end = std::to_chars(buffer.begin(), buffer.end(), value, std::chars_format::general, digits);
  return {buffer.data(), end.ptr};
}

Shape detail::unravel(Index index, const Shape& shape) {
  Shape place = shape;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    place[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return place;
}

}  // namespace pb
