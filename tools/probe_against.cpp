#include "probe_against.h"

#include <pullback/check/activations.h>
#include <pullback/cli/print.h>
#include <pullback/io/safetensors.h>
#include <pullback/lm/model_files.h>

namespace pb::cli {
namespace {

Tensor ids_of(const Safetensors& dump, Index vocabulary) {
  const Tensor ids = dump.load("ids");
  const auto is_token = [&](Index id) { return id >= 0 && id < vocabulary; };
  require<InputError>(ids.rank() == 2 && ids.numel() > 0 && !is_float(ids.dtype()) &&
                          std::ranges::all_of(ids.to_vector<Index>(), is_token),
                      dump.path().string(), ": ids must be integers [B, T] from 0 to ", vocabulary - 1, ", got ", ids);
  return ids;
}

}  // namespace

int compare_with_dump(const std::filesystem::path& model, const std::filesystem::path& path, const Shared& shared) {
  constexpr double tolerance = 1e-3;  // of two whole runs in fp32
  const TensorOptions options = shared.apply(DType::fp32);
  const lm::ModelFiles files({model});
  const Safetensors dump(path);
  const Tensor ids = ids_of(dump, files.base.config().vocabulary).copy({DType::int32, options.device});
  NamedTensors expected;
  for (const std::string& name : dump.names()) {
    if (name != "ids") expected[name] = dump.load(name);
  }
  require<InputError>(!expected.empty(), path.string(), ": it holds no activations");
  const lm::Decoder decoder = files.load(options).decoder;
  const Report report = compare_activations([&] { decoder.logits(decoder(ids)); }, expected, tolerance);

  const Table table{{"module", 42}, {"error", 10}, {"tolerance", 10}, {"status", 6}};
  if (!shared.json) table.print_header();
  for (const Finding& found : report.findings) {
    if (shared.json) {
      print_json({{"module", found.tensor},
                  {"error", found.error},
                  {"tolerance", tolerance},
                  {"status", text(found.status)},
                  {"detail", found.detail}});
    } else {
      table.print({printable(found.tensor), scientific(found.error), scientific(tolerance), text(found.status)});
    }
  }
  const auto first = std::ranges::find(report.findings, Status::fail, &Finding::status);
  JsonObject summary{{"passed", report.passed()}, {"results", std::ssize(report.findings)}, {"tokens", ids.numel()}};
  std::string verdict = text("PASS all ", report.findings.size(), " results, on ", ids.numel(), " tokens");
  if (first != report.findings.end()) {
    summary.emplace_back("first_module", first->tensor);
    verdict = printable(text("FAIL ", first->tensor, "\n  ", first->detail));
  }
  print_line(shared.json ? to_json(summary) : verdict);
  return report.passed() ? 0 : 1;
}

}  // namespace pb::cli
