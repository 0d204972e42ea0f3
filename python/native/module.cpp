#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/kernels/row_format.h"
#include "core/specs/spec_json.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/gil.h"

namespace embank::python {
namespace {

nb::object as_python(const Error& error) {
  nb::object resolve = nb::none();
  nb::list earlier;
  bool in_doubt = false;
  if (const auto* unknown = dynamic_cast<const UnknownOutcome*>(&error)) {
    in_doubt = true;
    resolve = nb::cpp_function(
        [outcome = *unknown] { return without_gil([&] { return outcome.resolve(); }); });
  } else if (const auto* summary = dynamic_cast<const EarlierPushFailed*>(&error)) {
    in_doubt = summary->in_doubt();
    for (const std::exception_ptr& each : summary->errors()) {
      try {
        std::rethrow_exception(each);
      } catch (const Error& own) {
        earlier.append(as_python(own));
      }
    }
  }
  const std::string_view text = error.what();
  return nb::module_::import_("embank.errors")
      .attr("_from_native")(static_cast<int>(error.kind()), nb::bytes(text.data(), text.size()),
                            error.version(), in_doubt, resolve, earlier);
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      const nb::object exception = as_python(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    } catch (nb::python_error& interruption) {
      interruption.restore();  // Such as a Ctrl-C that came while the exception was being made.
    }
  }
}

// The width of each of the optimizer's slots, by name and in the order of storage.
nb::dict slot_widths(std::string_view optimizer_json, std::uint64_t dim) {
  const Optimizer optimizer = parse_optimizer(optimizer_json);
  nb::dict widths;
  for (const std::string& name : slot_names(optimizer))
    widths[name.c_str()] = slot_width(optimizer, dim);
  return widths;
}

}  // namespace
}  // namespace embank::python

NB_MODULE(_native, module) {
  using namespace embank;
  // Daemon threads and forked children hold on to objects at exit, which is no fault.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  python::bind_jobs(module);
  python::bind_client(module);
  python::bind_builder(module);
  python::bind_copy(module);
  python::bind_sums(module);
  python::bind_texts(module);
  python::bind_exports(module);
  module.attr("version") = EMBANK_VERSION;
  module.def("slot_widths", python::slot_widths);
  module.def("complete_optimizer",
             [](std::string_view text) { return to_text(parse_optimizer(text)); });
  module.def("complete_initializer",
             [](std::string_view text) { return to_text(parse_initializer(text)); });
}
