#include <pullback/lm/run/run_log.h>
#include <pullback/lm/text/json_fields.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

namespace pb::lm {

std::string to_json(const StepRecord& r) {
  const auto rate = [&](Index tokens) { return convert<Index>(static_cast<double>(tokens) / r.seconds); };
  return nlohmann::ordered_json{{"step", r.step},
                                {"loss", r.loss},
                                {"grad_norm", r.grad_norm},
                                {"lr", r.lr},
                                {"tokens", r.tokens},
                                {"tokens_per_s", rate(r.tokens)},
                                {"all_tokens", r.all_tokens},
                                {"all_tokens_per_s", rate(r.all_tokens)},
                                {"peak_mib", r.peak_bytes >> 20}}
      .dump();
}

std::string to_json(const Validation& v) {
  return nlohmann::ordered_json{{"after_step", v.step}, {"val_loss", v.loss}, {"val_tokens", v.tokens}}.dump();
}

std::map<Index, Validation> read_validations(const std::filesystem::path& log) {
  std::map<Index, Validation> found;
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("{\"after_step\":") || !line.ends_with('}')) continue;
    const JsonFields fields(line, log.string());
    const Index step = fields.integer("after_step");
    found[step] = {step, fields.number("val_loss", NAN), fields.integer("val_tokens")};
  }
  return found;
}

}  // namespace pb::lm
