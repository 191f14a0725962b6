// A stand-in for qnn_executor_runner. It keeps the stock runner's flags, files and exit codes, including the
// ways in which that one exits with 0 after failing, and really executes the program on the HTP emulator.
// A file named "runner-fault" in $RIG_ROOT makes it misbehave: see the uses of `fault`. With "refuse TEXT" it fails to
// load a program that holds the text, and with "swap OLD NEW" it computes with one constant in the place of another.
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch;
using std::string;
using Strings = std::vector<string>;

std::map<string, string> flags = {
    {"model_path", "model.pte"}, {"input_list_path", "input_list.txt"}, {"output_folder_path", "outputs"},
    {"iteration", "1"}, {"warm_up", "0"}, {"method_index", "0"}, {"etdump_path", "etdump.etdp"},
    {"performance_output_path", "inference_speed.txt"}, {"debug_output_path", "debug_output.bin"},
    {"debug_buffer_size", "100000000"}, {"input_shape_path", ""}, {"output_shape_path", ""},
    {"shared_buffer", "false"}, {"dump_intermediate_outputs", "false"},
    {"log_level", ""}, {"htp_performance_mode", ""}, {"profile_level", ""}};

string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

// With a file named "android-preset" in $RIG_ROOT, it logs only to logcat, as such a build does.
void say(const string& line) {
  std::ofstream(variable("RIG_ROOT") + "/logcat", std::ios::app) << getpid() << " " << line << std::endl;
  if (access((variable("RIG_ROOT") + "/android-preset").c_str(), F_OK)) std::cerr << line << std::endl;
}

void note(const string& text) { say("I 00:00:00.000000 executorch:runner.cpp:0] " + text); }

void require(bool condition, const string& text) {
  if (condition) return;
  say("F 00:00:00.000000 executorch:runner.cpp:0] " + text);
  abort();
}

string slurp(const string& path) {
  std::stringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

void spill(const string& path, const void* data, size_t size) {
  std::ofstream(path, std::ios::binary).write(static_cast<const char*>(data), size);
  if (std::filesystem::is_regular_file(path))
    std::ofstream(variable("RIG_ROOT") + "/flash", std::ios::app) << path << std::endl;
}

Strings cut(const string& text, char separator) {
  Strings parts(1);
  for (char letter : text) letter == separator ? parts.push_back("") : parts.back().push_back(letter);
  return parts;
}

Strings lines_of(const string& path) {
  Strings lines = cut(slurp(path), '\n');
  if (lines.back().empty()) lines.pop_back();
  for (string& line : lines) if (!line.empty() && line.back() == '\r') line.pop_back();
  return lines;
}

std::vector<std::vector<int32_t>> shapes_in(const string& path) {
  std::vector<std::vector<int32_t>> shapes;
  for (const string& line : lines_of(path)) {
    shapes.emplace_back();
    for (const string& size : cut(line, ',')) shapes.back().push_back(std::stoi(size));
  }
  return shapes;
}

bool found(const string& library, const Strings& folders) {
  for (const string& folder : folders) if (access((folder + "/" + library).c_str(), R_OK) == 0) return true;
  return false;
}

bool read_flags(int count, char** words) {
  for (int i = 1; i < count; i++) {
    string word = words[i], name = word.substr(std::min<size_t>(2, word.size()), word.find('=') - 2);
    if (word.rfind("--", 0) != 0 || !flags.count(name)) return false;
    if (word.find('=') != string::npos) flags[name] = word.substr(word.find('=') + 1);
    else if (flags[name] == "false") flags[name] = "true";
    else if (++i < count) flags[name] = words[i];
    else return false;
  }
  return true;
}

// The pushed libraries are placeholders, but they must be where a phone would look for them.
void load_libraries(const string& fault) {
  Strings path = cut(variable("LD_LIBRARY_PATH"), ':');
  string arch = "libQnnHtpV" + variable("RIG_HTP");
  for (const char* name : {"libqnn_executorch_backend.so", "libQnnHtp.so", "libQnnSystem.so"})
    require(found(name, path), string("Cannot Open QNN library ") + name);
  // QNN tells the two apart only in a warning.
  string missing = fault == "no-cdsprpc" ? "libcdsprpc.so" : "";
  if (fault == "no-stub" || !found(arch + "Stub.so", path)) missing = arch + "Stub.so";
  if (!missing.empty() && flags["log_level"] >= "2")
    say("[WARNING] [Qnn ExecuTorch]: Failed in loading stub: " + missing + ": cannot open shared object file");
  require(missing.empty(), "loadRemoteSymbols failed with err 4000");
  string skels = variable(getenv("DSP_LIBRARY_PATH") ? "DSP_LIBRARY_PATH" : "ADSP_LIBRARY_PATH");
  require(found(arch + "Skel.so", {skels}) && fault != "skel", "Failed to load skel, error: 4000");
  note("Successfully opened libcdsprpc.so");
  note("fastrpc memory map for fd: 12 with length: 4096 succeeded");
  for (const char* name : {"/libQnnHtp.so", "/libQnnSystem.so"})
    require(dlopen((variable("RIG_EMULATOR") + name).c_str(), RTLD_NOW), "the rig cannot load the emulator");
}

int main(int count, char** words) {
  if (!read_flags(count, words)) return std::cerr << "ERROR: unknown command line flag\n", 1;
  string root = variable("RIG_ROOT"), fault = slurp(root + "/runner-fault");
  std::ofstream commands(root + "/runner-commands", std::ios::app);
  commands << getpid();
  for (int i = 1; i < count; i++) commands << " " << words[i];
  commands << std::endl;
  require(fault != "abort", "Aborted on request");
  runtime::runtime_init();
  load_libraries(fault);

  runtime::BackendOptions<3> options;
  if (!flags["log_level"].empty()) (void)options.set_option("qnn_runtime_log_level", std::stoi(flags["log_level"]));
  if (!flags["profile_level"].empty())
    (void)options.set_option("qnn_runtime_profile_level", std::stoi(flags["profile_level"]));
  if (!flags["htp_performance_mode"].empty())
    (void)options.set_option("qnn_runtime_htp_performance_mode", std::stoi(flags["htp_performance_mode"]));
  require(runtime::set_option("QnnBackend", options.view()) == runtime::Error::Ok, "Failed to set runtime options.");

  require(access(flags["model_path"].c_str(), R_OK) == 0, "FileDataLoader::from() failed");
  auto* tracer = new etdump::ETDumpGen();
  string pte = slurp(flags["model_path"]);
  Strings told = cut(fault, ' ');
  if (told[0] == "swap")
    for (size_t at; (at = pte.find(told[1])) != string::npos;) pte.replace(at, told[1].size(), told[2]);
  extension::Module module(std::make_unique<extension::BufferDataLoader>(pte.data(), pte.size()), nullptr, nullptr,
                           std::unique_ptr<runtime::EventTracer>(tracer));
  if (module.load() != runtime::Error::Ok) return std::cerr << "Failed to parse model file\n", 1;
  auto name = module.program()->get_method_name(std::stoi(flags["method_index"]));
  require(name.ok(), "Program has no methods");
  bool refused = told[0] == "refuse" && pte.find(told[1]) != string::npos;
  require(!refused && module.load_method(*name) == runtime::Error::Ok, string("Loading of method ") + *name + " failed");
  // Unlike Module, a Method does not copy its inputs in again before each execution. Nor does the stock runner.
  runtime::Method* method = module.method(*name).get();
  note("Method loaded.");
  require(flags["shared_buffer"] == "false", "Failed to allocate custom memory. tensor index: 0");
  size_t debug_size = flags["dump_intermediate_outputs"] == "true" ? std::stoi(flags["debug_buffer_size"]) : 0;
  auto* debug = static_cast<uint8_t*>(malloc(debug_size));
  if (debug_size) {
    (void)tracer->set_debug_buffer({debug, debug_size});
    tracer->set_event_tracer_debug_level(runtime::EventTracerDebugLogLevel::kIntermediateOutputs);
  }

  bool reshaped = !flags["input_shape_path"].empty() && !flags["output_shape_path"].empty();
  auto input_shapes = shapes_in(flags["input_shape_path"]), output_shapes = shapes_in(flags["output_shape_path"]);
  auto meta = module.method_meta(*name).get();
  std::vector<extension::TensorPtr> unplanned;  // outputs that the program has no memory for
  for (size_t i = 0; i < meta.num_outputs(); i++) {
    auto info = meta.output_tensor_meta(i);
    if (!info.ok() || info->is_memory_planned()) continue;
    unplanned.push_back(extension::empty({info->sizes().begin(), info->sizes().end()}, info->scalar_type()));
    require(module.set_output(*name, unplanned.back(), i) == runtime::Error::Ok, "Failed to set output tensor");
  }
  Strings lines = lines_of(flags["input_list_path"]);
  double milliseconds = 0;
  for (size_t line = 0; line < lines.size(); line++) {
    Strings files = cut(lines[line], ' '), contents(files.size());
    require(files.size() == meta.num_inputs(), "Number of inputs mismatch with input files");
    std::vector<extension::TensorPtr> inputs;
    for (size_t i = 0; i < files.size(); i++) {
      auto info = meta.input_tensor_meta(i);
      require(info.ok(), "Input is not a tensor");
      contents[i] = slurp(files[i]);
      require(reshaped || contents[i].size() == info->nbytes(), "Input size mismatch.");
      contents[i].resize(info->nbytes());
      auto shape = reshaped ? input_shapes.at(i) : std::vector<int32_t>(info->sizes().begin(), info->sizes().end());
      inputs.push_back(extension::from_blob(contents[i].data(), shape, info->scalar_type()));
      require(method->set_input(*inputs.back(), i) == runtime::Error::Ok, "Failed to set input tensor");
    }
    for (int i = 0; i < std::stoi(flags["warm_up"]); i++) (void)method->execute();
    note("Start inference (" + std::to_string(line) + ")");
    while (fault == "hang" && slurp(root + "/runner-fault") == "hang") usleep(50000);
    if (fault == "segfault") raise(SIGSEGV);
    bool succeeded = fault != "execute";
    auto started = std::chrono::steady_clock::now();
    for (int i = 0; i < std::stoi(flags["iteration"]); i++)
      succeeded = method->execute() == runtime::Error::Ok && fault != "execute";
    milliseconds += std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - started).count();
    require(succeeded, string("Execution of method ") + *name + " failed with status 0x1");
    for (size_t i = 0; i < method->outputs_size() && fault != "silent"; i++) {
      const auto& tensor = method->get_output(i).toTensor();
      if (fault == "drift" && line > 0) memset(tensor.mutable_data_ptr(), 0, tensor.nbytes());
      size_t size = reshaped ? tensor.element_size() : tensor.nbytes();
      if (reshaped) for (int32_t length : output_shapes.at(i)) size *= length;
      string file = "/output_" + std::to_string(line) + "_" + std::to_string(i) + ".raw";
      spill(flags["output_folder_path"] + file, tensor.const_data_ptr(), fault == "short" ? size / 2 : size);
    }
  }
  if (access(flags["input_list_path"].c_str(), R_OK) == 0)
    std::ofstream(flags["performance_output_path"]) << milliseconds / lines.size();
  auto dump = tracer->get_etdump_data();
  spill(flags["etdump_path"], dump.buf, dump.size);
  if (debug_size) spill(flags["debug_output_path"], debug, debug_size);
}
