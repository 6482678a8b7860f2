#include <fmt/format.h>
#include <pullback/io/printable.h>
#include <pullback/lm/run/loss_curve.h>
#include <pullback/lm/text/unicode.h>

#include <cmath>

namespace pb::lm {
namespace {

constexpr double left = 64, right = 776, top = 56, bottom = 396;
constexpr std::size_t most_points = 1000, longest_title = 80;

/// As XML text, shortened to fit the plot.
std::string escaped(std::string_view raw) {
  const std::string valid = printable(raw);
  std::string_view rest = valid;
  std::string xml;
  for (std::size_t count = 0; !rest.empty() && count < longest_title; ++count) {
    const Utf8Char c = first_char(rest);
    if (c.code == '&' || c.code == '<' || c.code == '>') {
      xml += text("&#", static_cast<int>(c.code), ';');
    } else {
      append_utf8(xml, c.code == 0xFFFE || c.code == 0xFFFF ? Utf8Char::replacement : c.code);
    }
    rest.remove_prefix(c.bytes);
  }
  return rest.empty() ? xml : xml + "...";
}

/// From 0 to a whole number of ticks, which are 1, 2 or 5 times a power of ten apart.
struct Axis {
  Axis(double highest, double least_tick) {
    const double rough = std::max(highest / 8, least_tick), power = std::pow(10, std::floor(std::log10(rough)));
    tick = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    ticks = std::max(1, static_cast<int>(std::ceil(highest / tick)));
  }
  double share(double value) const { return value / (tick * ticks); }

  double tick;
  int ticks;
};

std::string label(double x, double y, const char* anchor, std::string_view words, const char* colour = "#333") {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' fill='{}'>{}</text>\n", x, y, anchor, colour, words);
}

}  // namespace

std::string loss_curve(std::string_view title, std::span<const StepRecord> log, std::vector<Validation> marks) {
  std::erase_if(marks, [](const Validation& mark) { return !std::isfinite(mark.loss); });
  double highest = 0;
  for (const Validation& mark : marks) highest = std::max(highest, mark.loss);
  for (const StepRecord& record : log) highest = std::max(highest, record.loss);
  const double last = log.empty() ? 0 : static_cast<double>(log.back().step);
  const Axis steps(last, 1), losses(highest, 1e-3);
  const auto x = [&](double step) { return left + (right - left) * steps.share(step); };
  const auto y = [&](double loss) { return bottom - (bottom - top) * losses.share(loss); };

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' width='800' height='450' viewBox='0 0 800 450' "
      "font-family='sans-serif' font-size='13'>\n<rect width='800' height='450' fill='white'/>\n";
  svg += fmt::format("<text x='{}' y='24' font-size='15' fill='#111'>{}</text>\n", left, escaped(title));
  svg +=
      label(left, top - 10, "start", "loss, nats a token") + label((left + right) / 2, bottom + 42, "middle", "step");
  for (int i = 0; i <= losses.ticks; ++i) {
    const double loss = i * losses.tick;
    svg += fmt::format("<path d='M{} {:.1f}H{}' stroke='{}'/>\n", left, y(loss), right, i == 0 ? "#333" : "#ddd");
    svg += label(left - 8, y(loss) + 4, "end", fmt::format("{:.3g}", loss));
  }
  for (int i = 0; i <= steps.ticks; ++i) {
    svg += label(x(i * steps.tick), bottom + 20, "middle", fmt::format("{:.0f}", i * steps.tick));
  }

  // A long run is drawn as the means of equal stretches.
  const std::size_t stretch = log.size() / most_points + 1;
  std::string points;
  for (std::size_t first = 0; first < log.size(); first += stretch) {
    const std::span part = log.subspan(first, std::min(stretch, log.size() - first));
    double sum = 0;
    for (const StepRecord& record : part) sum += record.loss;
    const double middle = static_cast<double>(part.front().step + part.back().step) / 2;
    points += fmt::format("{:.1f},{:.1f} ", x(middle), y(sum / static_cast<double>(part.size())));
  }
  svg += fmt::format("<polyline points='{}' fill='none' stroke='#1f64b4' stroke-width='1.5'/>\n", points);
  if (!log.empty()) {
    svg += label(right - (marks.empty() ? 0 : 130), top - 10, "end", fmt::format("training {:.4g}", log.back().loss),
                 "#1f64b4");
  }
  for (const Validation& mark : marks) {
    svg += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='4' fill='#c8500a'/>\n", x(static_cast<double>(mark.step)),
                       y(mark.loss));
  }
  if (!marks.empty())
    svg += label(right, top - 10, "end", fmt::format("validation {:.4g}", marks.back().loss), "#c8500a");
  return svg + "</svg>\n";
}

}  // namespace pb::lm
