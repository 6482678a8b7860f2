#include <pullback/lm/hub/cache.h>
#include <pullback/lm/model/presets.h>
#include <pullback/lm/pretraining.h>
#include <pullback/lm/run/run_data.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/token_file.h>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the constructors fill the settings before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// With no --val, this share of the tokens is held out, up to a number of rows that is quick to score.
constexpr double default_val_share = 0.05;
constexpr Index default_val_rows = 1024;

/// The default text may differ from one build to the next, so a run keeps the one that it began with.
bool has_own_text(const RunFolder& folder, const RunOptions& options) {
  return options.resume && is_there(folder.default_text());
}

/// A corpus leaves out the folders of runs, and a run's own files are no data, so the text would differ on resuming.
void require_apart(const fs::path& out, const fs::path& data) {
  std::error_code ignored;
  if (!fs::is_directory(out, ignored) || fs::is_empty(out, ignored) || !fs::is_directory(data, ignored)) return;
  const fs::path below = fs::relative(out, data, ignored);
  const bool is_read = below == "." || (!is_run_folder(out) && !below.native().starts_with('.'));
  require<InputError>(below.empty() || !is_read, out.string(), ": the folder's files are part of the text in ",
                      data.string(), "; choose another --out");
}

/// A resumed run takes its checkpoint's tokenizer, so the folder that it came from need not exist any more.
std::shared_ptr<const Tokenizer> choose_tokenizer(RunSettings& s, const RunFolder& folder, bool resume) {
  std::shared_ptr<const Tokenizer> kept;
  if (resume && folder.has_checkpoint()) {
    kept = Checkpoint(folder.checkpoint()).tokenizer();
    if (s.tokenizer == RunSettings::load(folder.settings()).tokenizer) return kept;
  }
  if (!s.tokenizer) return std::make_shared<ByteTokenizer>();
  require<InputError>(!s.tokenizer->empty(), "--tokenizer must name a folder or a model on the hub");
  std::shared_ptr<const Tokenizer> given = load_tokenizer(find_folder(*s.tokenizer, "tokenizer.json"));
  require<InputError>(!kept || kept->definition() == given->definition(), "--tokenizer: ", *s.tokenizer,
                      " differs from the tokenizer that the run began with");
  if (is_there(*s.tokenizer)) s.tokenizer = fs::absolute(*s.tokenizer).string();  // a hub name stays as it is
  return given;
}

Description describe_run(const RunSettings& s, const Tokenizer& tokenizer) {
  DecoderConfig config = preset(*s.preset).model;
  config.vocabulary = std::max(config.vocabulary, round_up(tokenizer.size(), 8));  // rows of logits stay aligned
  config.context = *s.seq_len;
  config.layers = parse_layers(*s.layers);
  Description description = describe(config);
  for (const MixerFlag& flag : s.mixer_flags) flag.apply(description);
  return description;
}

/// A resumed run takes its checkpoint's sizes, so it does not depend on this release's presets and defaults.
Model make_model(const RunSettings& s, std::shared_ptr<const Tokenizer> tokenizer, const RunFolder& folder,
                 bool resume) {
  const Description config =
      resume && folder.has_checkpoint() ? Checkpoint(folder.checkpoint()).config() : describe_run(s, *tokenizer);
  const Scoped seeded(generator(), Generator{*s.seed});
  return {{config, {*s.dtype, *s.device}}, std::move(tokenizer)};
}

}  // namespace

PretrainingRun::PretrainingRun(RunSettings settings, const RunOptions& options)
    : Run(std::move(settings), options, RunKind::pretraining) {
  RunSettings& s = settings_;
  set_default(s.preset, "tiny");
  const Preset& p = preset(*s.preset);
  std::string layers = comma_separated(p.model.layers);
  std::erase(layers, ' ');
  set_default(s.layers, layers);
  set_default(s.batch, p.batch);
  set_default(s.seq_len, p.model.context);
  set_default(s.lr, p.lr);
  set_default(s.weight_decay, TrainOptions().weight_decay);
  if (!s.epochs) set_default(s.steps, p.steps);

  data_ = read_data(options);
  const fs::path data = s.data.value_or("the built-in text");
  const fs::path name = data.has_filename() ? data.filename() : data.parent_path().filename();
  start({make_model(s, data_.tokenizer, folder_, options.resume), data_.training, data_.validation,
         text(*s.preset, " on ", name.string()), p.warmup},
        options);
  if (!writes()) return;
  if (!s.data && !has_own_text(folder_, options)) write_file(folder_.default_text(), options.default_text);
  s.save(folder_.settings());
}

PretrainingRun::Data PretrainingRun::read_data(const RunOptions& options) {
  RunSettings& s = settings_;
  Data data{.tokenizer = choose_tokenizer(s, folder_, options.resume)};
  // Only rank 0 is sure to see the run's folder.
  const fs::path scratch = is_there(folder_.path()) ? folder_.path() : fs::temp_directory_path();
  const RunSources sources = RunSources::of(s);
  const auto read = [&](const DataSource& from) {
    for (const std::string& path : from.paths) require_apart(folder_.path(), path);
    TokenWriter writer(*data.tokenizer, scratch);
    if (began_with_release(s)) writer.repeat_start();
    data.notes += began_with_release(s) ? read_released_documents(from, writer) : read_documents(from, writer);
    return writer.finish();
  };
  const auto read_default = [&](std::string_view document) {
    TokenWriter writer(*data.tokenizer, scratch);
    writer.add(document);
    writer.end_document();
    return writer.finish();
  };

  const bool kept = has_own_text(folder_, options);
  const std::string source = s.data.value_or(kept ? folder_.default_text().string() : "the built-in text");
  MappedTokens training = s.data ? read(sources.data) : read_default(kept ? read_file(source) : options.default_text);
  keep_fingerprint(s.data_hash, fingerprint(training.tokens), text("--data: ", source, " differs from the text"));
  const Index total = std::ssize(training.tokens) - 1;
  require<InputError>(total >= *s.seq_len, source, ": the text is too short: it has ", total,
                      " tokens, and one row takes ", *s.seq_len, "\n  give more text, or a smaller --seq-len");

  MappedTokens validation;
  if (const std::optional<double> share = s.val ? s.val_fraction() : default_val_share) {
    auto held = static_cast<Index>(*share * static_cast<double>(total));
    if (!s.val) held = std::min(held, default_val_rows * *s.seq_len);
    validation = {training.tokens.last(held + 1), training.mapping};
    training.tokens = training.tokens.first(training.tokens.size() - held);
  } else {
    validation = read(sources.held);
  }
  keep_fingerprint(s.val_hash, fingerprint(validation.tokens), "--val: the held-out text differs from the text");

  make_data_paths_absolute(s);
  data.tokens = std::ssize(training.tokens) - 1;
  data.training = cut_into_rows(std::move(training), *s.seq_len);
  data.validation = cut_into_rows(std::move(validation), *s.seq_len);
  return data;
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
