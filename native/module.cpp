// gemm_backends._runtime._native. Its types are declared for Python in _native.pyi, in that folder.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gemm.h"
#include "launch.h"
#include "program.h"

namespace nb = nanobind;
using namespace gb;

namespace {
std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

using Addresses = std::vector<uintptr_t>;

// While there is one, it is told of each step that this thread runs. Python keeps it alive.
thread_local PyObject* watcher = nullptr;

// The six tensors' addresses, then alpha's and beta's if those are on the device, then any workspace's.
void multiply(Gemm& gemm, size_t algorithm, const Addresses& addresses, uintptr_t stream) {
  const auto at = [&](size_t index) { return addresses.at(index); };
  const bool scalars = gemm.has_scalars_on_device();
  const uintptr_t workspace = addresses.size() > (scalars ? 8 : 6) ? addresses.back() : 0;
  gemm.run(algorithm,
           {at(0), at(1), at(2), at(3), at(4), at(5), workspace, stream, scalars ? at(6) : 0, scalars ? at(7) : 0});
}

// Runs `step` of the Python object `owner`, with the GIL held on entry.
template <typename Owner, typename Run>
void run_watched(Owner& owner, Run step, const Addresses& addresses, uintptr_t stream) {
  if (watcher) {
    const auto kept = nb::cast<std::shared_ptr<Owner>>(nb::find(owner));
    nb::handle{watcher}(Step{[kept, step](const Addresses& given, uintptr_t on) { step(*kept, given, on); }}, addresses,
                        stream);
  }
  const nb::gil_scoped_release released;  // a launch blocks while the device's queue is full
  step(owner, addresses, stream);
}
}  // namespace

NB_MODULE(_native, module) {
  // Cached products outlive the module at interpreter exit.
  nb::set_leak_warnings(false);

  nb::enum_<Type>(module, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("float8_e4m3fn", Type::float8_e4m3fn)
      .value("float8_e5m2", Type::float8_e5m2)
      .value("float8_e4m3fnuz", Type::float8_e4m3fnuz)
      .value("float8_e5m2fnuz", Type::float8_e5m2fnuz)
      .value("float4_e2m1fn_x2", Type::float4_e2m1fn_x2);

  nb::class_<Library>(module, "Library")
      .def(nb::init<const std::string&, const std::string&>())
      .def("version", &Library::version, nb::arg("handle").none())
      .def_prop_ro("version_needs_handle", [](const Library& library) { return library.traits.version_needs_handle; })
      .def_prop_ro("file", &Library::file);

  nb::class_<Handle>(module, "Handle").def(nb::init<std::shared_ptr<const Library>, bool>());

  nb::class_<GemmSpec>(module, "GemmSpec")
      .def(nb::init<>())
      .def_rw("m", &GemmSpec::m)
      .def_rw("n", &GemmSpec::n)
      .def_rw("k", &GemmSpec::k)
      .def_rw("a_stride", &GemmSpec::a_stride)
      .def_rw("b_stride", &GemmSpec::b_stride)
      .def_rw("out_stride", &GemmSpec::out_stride)
      .def_rw("batches", &GemmSpec::batches)
      .def_rw("a_batch_stride", &GemmSpec::a_batch_stride)
      .def_rw("b_batch_stride", &GemmSpec::b_batch_stride)
      .def_rw("out_batch_stride", &GemmSpec::out_batch_stride)
      .def_rw("a_type", &GemmSpec::a_type)
      .def_rw("b_type", &GemmSpec::b_type)
      .def_rw("out_type", &GemmSpec::out_type)
      .def_rw("bias_type", &GemmSpec::bias_type)
      .def_rw("a_scale_mode", &GemmSpec::a_scale_mode)
      .def_rw("b_scale_mode", &GemmSpec::b_scale_mode)
      .def_rw("gain", &GemmSpec::gain)
      .def_rw("accumulate", &GemmSpec::accumulate)
      .def_rw("scalars_on_device", &GemmSpec::scalars_on_device)
      .def_rw("fast_accumulation", &GemmSpec::fast_accumulation)
      .def_rw("alignment_bytes", &GemmSpec::alignment_bytes)
      .def_rw("max_workspace_bytes", &GemmSpec::max_workspace_bytes)
      .def_rw("algorithms_wanted", &GemmSpec::algorithms_wanted);

  nb::class_<Algorithm>(module, "Algorithm")
      .def_ro("id", &Algorithm::id)
      .def_ro("splits", &Algorithm::splits)
      .def_ro("workspace_bytes", &Algorithm::workspace_bytes);

  nb::class_<Gemm>(module, "Gemm")
      .def(nb::init<const Handle&, const GemmSpec&>())
      .def_prop_ro("algorithms", &Gemm::algorithms, nb::rv_policy::copy)
      .def("kernel_name", &Gemm::kernel_name)
      .def("run", [](Gemm& gemm, size_t algorithm, const Addresses& addresses, uintptr_t stream) {
        const auto step = [=](Gemm& own, const Addresses& given, uintptr_t on) { multiply(own, algorithm, given, on); };
        run_watched(gemm, step, addresses, stream);
      });

  nb::class_<Kernel>(module, "Kernel")
      .def(
          "__init__",
          [](Kernel* self, nb::bytes cubin, const std::string& name, int device, unsigned threads,
             unsigned shared_bytes, bool prefers_shared) {
            new (self) Kernel(view(cubin), name, device, threads, shared_bytes, prefers_shared);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("prefers_shared") = true)
      .def(nb::init<uintptr_t, int, unsigned, unsigned>());

  nb::class_<Launch>(module, "Launch")
      .def(
          "__init__",
          [](Launch* self, const Kernel& kernel, unsigned ctas, unsigned cluster, nb::bytes constants,
             Members<Place> pointers, Members<Matrix> tensor_maps, std::vector<size_t> starts, bool starts_early) {
            new (self) Launch(kernel, ctas, cluster, view(constants), std::move(pointers), std::move(tensor_maps),
                              std::move(starts), starts_early);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("starts") = std::vector<size_t>{0},
          nb::arg("starts_early") = true);

  nb::class_<Sequence>(module, "Sequence")
      .def("__init__", [](Sequence* self, std::vector<Launch> launches) { new (self) Sequence{std::move(launches)}; })
      .def("run", [](Sequence& sequence, const Addresses& addresses, uintptr_t stream) {
        run_watched(sequence, std::mem_fn(&Sequence::run), addresses, stream);
      });

  nb::class_<Step>(module, "Step");

  nb::class_<Program>(module, "Program")
      .def("__init__", [](Program* self, decltype(Program::steps) steps) { new (self) Program{std::move(steps)}; })
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());

  module.def(
      "watch", [](nb::handle callback) { watcher = callback.is_none() ? nullptr : callback.ptr(); }, nb::arg().none());
}
