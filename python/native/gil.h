#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace embank::python {

// Lets other Python threads run while this one is in the store.
class WithoutGil {
 public:
  WithoutGil() : outer_(current) { current = PyEval_SaveThread(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil(current);
    current = outer_;
  }

  // Runs Python's signal handlers, and throws what they raise, such as KeyboardInterrupt.
  static void check_signals() {
    if (current == nullptr) return;
    take_gil(current);
    struct GiveBack {
      ~GiveBack() { PyEval_SaveThread(); }
    } const give_back;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  }

 private:
  static void take_gil(PyThreadState* state) {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      // An exiting Python ends a daemon thread by unwinding it, which C++ would turn into an abort.
      while (true) pause();
    }
  }

  static inline thread_local PyThreadState* current = nullptr;
  PyThreadState* outer_;  // A signal handler may itself call the store.
};

template <class Work>
auto without_gil(Work work) {
  const WithoutGil released;
  return work();
}

}  // namespace embank::python
