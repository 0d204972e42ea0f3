#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "core/model/errors.h"
#include "node/copy/copy_command.h"
#include "python/native/bindings.h"
#include "python/native/gil.h"

namespace embank::python {
namespace {

namespace nb = nanobind;

// Runs `work` with the GIL, from any thread, and throws Python's exception as FileSystem does.
template <class Work>
auto in_python(const char* verb, const Path& path, Work work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    throw Error(
        error.matches(PyExc_FileNotFoundError) ? ErrorKind::not_found : ErrorKind::unavailable,
        concat("cannot ", verb, " ", printable(path.native()), ": ",
               printable(nb::repr(error.value()).c_str())));
  }
}

// A Python object whose last owner may be any thread. Its close() is called then.
std::shared_ptr<nb::object> closing(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* owned) {
            const nb::gil_scoped_acquire gil;
            failure_of([&] { owned->attr("close")(); });
            delete owned;
          }};
}

// An embank._copy._objects.Upload. It can only be written from its start to its end.
class UploadedFile final : public WritableFile {
 public:
  UploadedFile(Path path, std::shared_ptr<nb::object> upload)
      : path_(std::move(path)), upload_(std::move(upload)) {}

  void write(std::uint64_t, std::span<const Bytes> pieces) override {
    for (const Bytes piece : pieces) {
      in_python("write", path_,
                [&] { upload_->attr("write")(nb::bytes(piece.data(), piece.size())); });
    }
  }
  void sync() override {
    if (upload_) in_python("write", path_, [&] { upload_->attr("finish")(); });
  }
  void start_sync() override {}
  void allocate(std::uint64_t, std::uint64_t) override {}
  void truncate(std::uint64_t) override {
    throw invalid_argument("cannot shorten ", printable(path_.native()));
  }
  bool is_deleted() override { return false; }
  bool is_at_its_path() override { return true; }

 private:
  Path path_;
  std::shared_ptr<nb::object> upload_;  // Null for an object that is already stored.
};

// An embank._copy._objects.ObjectFiles, which must outlive it.
class FilesAtUrl final : public FileSystem {
 public:
  explicit FilesAtUrl(nb::handle files) : files_(files) {}

  std::uint64_t size(const Path& file) override {
    return in_python("open", file, [&] { return nb::cast<std::uint64_t>(call("size", file)); });
  }
  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    if (out.empty()) return 0;
    return in_python("read", file, [&] {
      const auto got = nb::cast<nb::bytes>(call("read", file, offset, out.size()));
      const std::size_t size = std::min(got.size(), out.size());
      std::memcpy(out.data(), got.data(), size);
      return size;
    });
  }
  std::vector<std::string> list(const Path& directory) override {
    return in_python("list", directory,
                     [&] { return nb::cast<std::vector<std::string>>(call("names", directory)); });
  }
  std::unique_ptr<WritableFile> create(const Path& file) override {
    return std::make_unique<UploadedFile>(
        file, in_python("write", file, [&] { return closing(call("create", file)); }));
  }
  std::unique_ptr<WritableFile> reopen(const Path& file) override {
    return std::make_unique<UploadedFile>(file, nullptr);
  }
  bool make_directory(const Path& directory) override {
    in_python("make", directory, [&] { call("make_directory", directory); });
    return true;
  }
  void rename(const Path& from, const Path& to) override {
    in_python("rename", from, [&] { call("rename", from, to.native()); });
  }
  void remove(const Path& path) override {
    in_python("remove", path, [&] { call("remove", path); });
  }
  std::shared_ptr<void> lock(const Path& file) override {
    return in_python("lock", file, [&] {
      const nb::object lease = call("lock", file);
      return lease.is_none() ? nullptr : closing(lease);
    });
  }
  bool is_link(const Path&) override { return false; }
  void sync_directory(const Path&) override {}
  std::shared_ptr<void> pin(const Path&) override { return nullptr; }
  std::shared_ptr<void> claim(const Path&) override { return std::make_shared<bool>(); }

 private:
  template <class... More>
  nb::object call(const char* method, const Path& path, const More&... more) const {
    return files_.attr(method)(path.native(), more...);
  }

  nb::handle files_;
};

// `given` is a path, an address, or an ObjectFiles.
CopyEnd copy_end(nb::handle given) {
  if (!nb::hasattr(given, "url")) return {nb::cast<Path>(given)};
  return {nb::cast<std::string>(given.attr("url")), std::make_shared<FilesAtUrl>(given)};
}

// `terminal` is an embank._copy._command.Terminal.
CopyTerminal copy_terminal(nb::handle terminal) {
  const auto method = [terminal](const char* name) {
    return [terminal, name](const auto&... arguments) {
      return in_python("write to", "the terminal",
                       [&] { return terminal.attr(name)(arguments...).is(nb::bool_(true)); });
    };
  };
  return {method("say"), method("warn"), method("show"), method("is_stopped")};
}

}  // namespace

void bind_copy(nb::module_& module) {
  module.def("is_url", [](const Path& path) { return is_url(path); });
  module.def(
      "copy",
      [](nb::handle source, nb::handle dest, nb::handle terminal, bool watch, bool full,
         std::optional<std::size_t> keep, std::optional<double> timeout,
         const std::optional<Path>& token_file, const std::optional<Path>& ca_file) {
        const CopyOptions options{copy_end(source), copy_end(dest), watch,  full, keep,
                                  timeout,          token_file,     ca_file};
        const CopyTerminal callbacks = copy_terminal(terminal);
        without_gil([&] { run_copy(options, callbacks); });
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
      nb::arg().none(), nb::arg().none());
}

}  // namespace embank::python
