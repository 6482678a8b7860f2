#include <pullback/check/probe_run.h>
#include <pullback/cli/print.h>
#include <pullback/lm/model/presets.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/ops/fp8_support.h>
#include <pullback/ops/random.h>

#include <charconv>
#include <sstream>

#include "data_options.h"
#include "lm_commands.h"
#include "model_options.h"
#include "probe_against.h"

namespace pb::cli {
namespace {

using lm::Token;

/// A list such as "3,0,7", of numbers below `limit`.
std::vector<Token> numbers(std::string list, std::string_view name, Index limit) {
  std::ranges::replace(list, ',', ' ');
  std::istringstream words(list);
  std::vector<Token> all;
  for (std::string word; words >> word;) {
    Token value = 0;
    const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), value);
    require<InputError>(status == std::errc() && end == word.data() + word.size() && value >= 0 && value < limit, name,
                        " takes numbers from 0 to ", limit - 1, " with commas between them, got \"", word, '"');
    all.push_back(value);
  }
  require<InputError>(!all.empty(), name, " needs at least one number");
  return all;
}

/// The norms' weights stay trainable in a frozen base, so that backward passes through every layer.
void choose_gradients(const lm::Decoder& decoder, bool has_adapter, bool frozen_base,
                      const std::vector<std::string>& scopes) {
  for (const auto& entry : decoder.parameters()) {
    const std::string& name = entry.first;
    const auto holds = [&](const std::string& scope) { return name.starts_with(scope + '.'); };
    const bool trained = !frozen_base || name.ends_with("norm.weight") || (has_adapter && entry.second.wants_grad());
    entry.second.set_wants_grad(trained && (scopes.empty() || std::ranges::any_of(scopes, holds)));
  }
}

/// Reads from the folder what a projection of `decoder` was quantised from.
std::function<Tensor(const Tensor&)> unquantized_weights(const lm::Decoder& decoder, const lm::ModelFolder& folder) {
  std::map<std::uint64_t, std::string> names;
  for (const auto& [name, tensor] : decoder.state()) names[tensor.storage().serial()] = name;
  return [names, &folder](const Tensor& packed) {
    return folder.load(names.at(packed.storage().serial()), {DType::fp64, Device::cpu});
  };
}

void print_as_json(const ProbeRow& row) {
  JsonObject object{{"module", row.module},
                    {"op", row.op},
                    {"pass", text(row.pass)},
                    {"tensor", row.tensor},
                    {"error", row.error},
                    {"tolerance", row.tolerance},
                    {"accumulated", row.accumulated},
                    {"nan", row.has_nan},
                    {"status", text(row.status)},
                    {"detail", row.detail}};
  if (row.unquantized) object.emplace_back("unquantized", *row.unquantized);
  print_json(object);
}

void print_as_text(const ProbeRow& row, bool first) {
  std::vector<Table::Column> columns{{"module", 41},    {"op", 21},        {"pass", 8},         {"tensor", 12},
                                     {"own error", 10}, {"tolerance", 10}, {"accumulated", 12}, {"status", 8}};
  std::vector<std::string> cells{row.module,
                                 row.op,
                                 text(row.pass),
                                 row.tensor,
                                 scientific(row.error),
                                 scientific(row.tolerance),
                                 scientific(row.accumulated),
                                 text(row.status, row.has_nan ? " NaN" : "")};
  if (row.unquantized) {
    columns.insert(columns.end() - 1, {"unquantized", 12});
    cells.insert(cells.end() - 1, scientific(*row.unquantized));
  }
  const Table table(std::move(columns));
  if (first) table.print_header();
  table.print(cells);
}

struct Probe {
  std::optional<std::filesystem::path> model, adapter, data, against;
  std::optional<lm::Quant> quant;
  std::optional<std::string> preset, prompt, ids, layers, columns;
  std::optional<Index> tokens;
  std::filesystem::path failures = "runs/failures";
  bool no_fusions = false, unquantized = false, fp8 = false;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(
        {option("--model", model, model_help), option("--adapter", adapter, adapter_help),
         option("--quant", quant, quant_help),
         option("--preset", preset, "In place of --model: one of train's presets, with new weights"),
         option("--prompt", prompt, "The text to run, with no chat template"),
         option("--ids", ids, "The tokens to run, such as 5,17,2"),
         option("--data", data, "Run the start of this file's first record, or of its text"), columns_option(columns),
         option("--tokens", tokens, "How many tokens to draw, or the most to take from --data (default: 33)"),
         option("--layers", layers,
                "Replay only these layers, such as 0,27; or, with --preset, the mixers, such as mla,mla"),
         option("--no-fusions", no_fusions, "Run fused ops as their parts, each with its own rows"),
         option("--fp8", fp8, "Multiply the projections in fp8, as train --fp8 does; the CPU emulates it"),
         option("--unquantized", unquantized, "With NF4: add a column against the weights before quantisation"),
         option("--against", against, "In place of the replay: compare with a file from tools/dump_activations.py"),
         option("--failures", failures, "Where the first wrong call is saved")});
  }

  void check_usage() const {
    require<InputError>(model.has_value() != preset.has_value(), "give either --model or --preset");
    require<InputError>(model || (!adapter && !quant), "--adapter and --quant need --model");
    require<InputError>(int{prompt.has_value()} + int{ids.has_value()} + int{data.has_value()} <= 1,
                        "give only one of --prompt, --ids and --data");
    require<InputError>(!tokens || (!prompt && !ids), "--tokens does not apply to --prompt or --ids");
    require<InputError>(!against || (model && !adapter && !quant && !prompt && !ids && !data && !tokens && !layers &&
                                     !no_fusions && !unquantized && !fp8),
                        "--against takes only --model: the dump holds the input, and is of the plain model");
    require<InputError>(!against || shared.dtype != DType::bf16, "--against needs fp32 or fp64, since errors add up");
    require<InputError>(tokens.value_or(1) > 0, "--tokens must be at least 1, got ", tokens.value_or(1));
  }

  static std::vector<Token> first_example(const lm::DataSource& source, const lm::Tokenizer& tokenizer,
                                          const std::optional<lm::ModelFiles>& files) {
    const lm::Records records = lm::read_records(source);
    const lm::Record& first = records.items[0];
    if (!first.chat && first.prompt.empty()) return tokenizer.encode(first.completion);
    std::optional<lm::ChatTemplate> chat_template;
    if (records.has_chats()) chat_template = files ? files->chat_template() : lm::ChatTemplate::for_bytes();
    return lm::RecordDataset(records, tokenizer, chat_template).at(0).ids;
  }

  std::vector<Token> read_input(const lm::Tokenizer& tokenizer, Index vocabulary,
                                const std::optional<lm::ModelFiles>& files) const {
    if (ids) return numbers(*ids, "--ids", vocabulary);
    if (prompt) return tokenizer.encode(*prompt);
    const Index count = tokens.value_or(33);
    if (!data) return randint({count}, 0, std::min(vocabulary, tokenizer.size())).to_vector<Token>();
    std::vector<Token> all = first_example({{data->string()}, columns.value_or("")}, tokenizer, files);
    all.resize(std::min(all.size(), static_cast<std::size_t>(count)));
    return all;
  }

  lm::Description describe_preset(bool names_mixers) const {
    lm::DecoderConfig config = lm::preset(preset.value_or("")).model;
    config.vocabulary = std::max(config.vocabulary, lm::ByteTokenizer().size());
    if (names_mixers) config.layers = lm::parse_layers(layers.value_or(""));
    return describe(config);
  }

  void print_summary(const ProbeReport& report, Index length) const {
    if (!shared.json) {
      print_line(report.passed() ? text("PASS all ", report.rows.size(), " results, on ", length, " tokens")
                                 : printable(report.failure()));
      return;
    }
    JsonObject summary{{"passed", report.passed()}, {"results", std::ssize(report.rows)}, {"tokens", length}};
    if (const auto& row = report.first_failure) {
      summary.emplace_back("first_module", row->module);
      summary.emplace_back("first_op", row->op);
      summary.emplace_back("first_pass", text(row->pass));
      if (!report.case_file.empty()) summary.emplace_back("case", report.case_file.string());
    }
    print_json(summary);
  }

  int run(const Program& /*program*/) const {
    check_usage();
    if (model && against) return compare_with_dump(*model, *against, shared);
    const TensorOptions options = shared.apply();
    const std::string obstacle = fp8 ? pb::detail::why_no_fp8(options) : "";
    require<InputError>(obstacle.empty(), "--fp8: ", obstacle);
    std::optional<lm::ModelFiles> files;
    if (model) files.emplace(open_model({*model, adapter, quant}));
    require<InputError>(!unquantized || (files && files->quant == lm::Quant::nf4), "--unquantized needs --quant nf4");
    require<InputError>(!unquantized || (files && !files->base.is_quantized()),
                        "--unquantized needs the original weights, but this folder holds them only in NF4");
    const lm::ByteTokenizer bytes;
    const lm::Tokenizer& tokenizer = files ? *files->base.tokenizer() : bytes;
    const bool names_mixers = preset && layers && std::isalpha(static_cast<unsigned char>((*layers)[0])) != 0;
    const lm::Description config = files ? files->base.config() : describe_preset(names_mixers);

    ProbeOptions probing{.failures = failures, .seed = shared.seed, .fusions = !no_fusions};
    if (layers && !names_mixers) {
      for (const Token layer : numbers(*layers, "--layers", std::ssize(config.layers))) {
        probing.scopes.push_back(text("model.layers.", layer));
      }
    }
    probing.on_row = [&, first = true](const ProbeRow& row) mutable {
      shared.json ? print_as_json(row) : print_as_text(row, std::exchange(first, false));
    };

    const std::vector<Token> input = read_input(tokenizer, config.vocabulary, files);
    require<InputError>(!input.empty(), "the input has no tokens");
    std::vector<Token> targets(input.begin() + 1, input.end());
    targets.push_back(tokenizer.end_of_text());

    const lm::Decoder decoder = files ? files->load(options).decoder : lm::Decoder(config, options);
    if (fp8) {
      decoder.set_fp8();
      decoder.set_training();
    }
    choose_gradients(decoder, adapter.has_value(), files && (adapter || files->quant != lm::Quant::none),
                     probing.scopes);
    if (files && unquantized) probing.unquantized = unquantized_weights(decoder, files->base);
    const Shape shape{1, std::ssize(input)};
    const ProbeReport report = probe_run(
        [&] { return decoder.loss(tensor(input, shape, options.device), tensor(targets, shape, options.device)); },
        probing);
    print_summary(report, shape[1]);
    return report.passed() ? 0 : 1;
  }
};

}  // namespace

Command probe_command() { return command<Probe>("probe", "Find the first op at which a model departs from fp64"); }

}  // namespace pb::cli
