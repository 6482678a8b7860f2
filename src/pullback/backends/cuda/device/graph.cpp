// Stream capture. It runs on a stream of its own, so that other threads can go on using the library's, and in relaxed
// mode, so that a pool can grow by cudaMalloc.
#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/capture.h>

namespace pb::detail {
namespace {

using cuda::check;

struct Capture : Pinned {
  Capture() { check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "capturing a graph"); }
  ~Capture() {
    if (is_open) cudaStreamEndCapture(stream, &graph);
    if (graph != nullptr) cudaGraphDestroy(graph);
    cudaStreamDestroy(stream);
    cudaGetLastError();  // an abandoned capture may end with an error, which a later call must not find
  }

  Stream stream = nullptr;
  cudaGraph_t graph = nullptr;
  bool is_open = false;
};

}  // namespace

std::function<void(Stream)> record_cuda_graph(const std::function<void(Stream)>& work) {
  Capture capture;
  check(cudaStreamBeginCapture(capture.stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
  capture.is_open = true;
  work(capture.stream);
  capture.is_open = false;
  check(cudaStreamEndCapture(capture.stream, &capture.graph), "capturing a graph");

  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiateWithFlags(&made, capture.graph, 0), "preparing a graph");
  // One that is destroyed while it runs is freed when it ends.
  const std::shared_ptr<CUgraphExec_st> executable(made, cudaGraphExecDestroy);
  return [executable](Stream stream) { check(cudaGraphLaunch(executable.get(), stream), "replaying a graph"); };
}

}  // namespace pb::detail
