#include "actors/shard/dense_shard.h"

#include "actors/shard/gradients.h"
#include "core/kernels/matrix_kernels.h"

namespace embank {
namespace {

// Joins the consecutive parts in which a large tensor arrives.
std::vector<DensePart> whole_tensors(const std::vector<DensePart>& parts) {
  std::vector<DensePart> tensors;
  for (auto part = parts.begin(); part != parts.end();) {
    const auto end =
        std::find_if(part + 1, parts.end(), [](auto& next) { return next.offset == 0; });
    tensors.push_back(*part);
    if (end - part > 1) {
      const auto values = Array<float>::uninitialized(element_count(part->name, part->shape));
      for (; part != end; ++part) {
        std::copy(part->values.begin(), part->values.end(), values.begin() + part->offset);
      }
      tensors.back().values = values;
    }
    part = end;
  }
  return tensors;
}

// The mean over all ranks, of which some may have sent nothing.
Array<float> average(const std::vector<Array<const float>>& grads, std::uint32_t ranks) {
  auto mean = Array<float>::copy_of(grads.front());
  for (std::size_t i = 1; i < grads.size(); ++i) add_numbers(mean.data(), grads[i]);
  for (float& value : mean) value /= static_cast<float>(ranks);
  return mean;
}

// Whole gradients are averaged. Those for single rows are summed, as a table's are.
void step(DenseParameter& parameter, const std::vector<const DensePart*>& gradients,
          const UpdateRule& rule, std::uint32_t ranks) {
  std::vector<Array<const float>> whole;
  std::vector<Piece> by_row;
  for (const DensePart* part : gradients) {
    if (part->rows) {
      by_row.push_back({.routed = {*part->rows}, .values = part->values});
    } else {
      whole.push_back(part->values);
    }
  }
  const std::size_t width = parameter.row_width();
  if (width == 0) return;
  by_row = merge_duplicates(std::move(by_row), width);
  if (whole.empty()) {
    for (const Piece& piece : by_row)
      parameter.update_rows(rule, piece.routed.ids, piece.values.data());
    return;
  }
  if (ranks == 1 && gradients.size() == 1) return parameter.update(rule, whole.front().data());

  const Array<float> total = average(whole, ranks);
  for (const Piece& piece : by_row) {
    for (std::size_t i = 0; i < piece.routed.ids.size(); ++i) {
      add_numbers(total.data() + static_cast<std::size_t>(piece.routed.ids[i]) * width,
                  {piece.values.data() + i * width, width});
    }
  }
  parameter.update(rule, total.data());
}

}  // namespace

std::optional<Prepared> DenseShard::handle(const DenseTask& task) {
  if (const auto* prepare = std::get_if<PrepareDenseTask>(&task)) return run(*prepare);
  std::visit([&](const auto& other) { run(other); }, task);
  return std::nullopt;
}

void DenseShard::run(const ReadDenseTask& task) {
  task.call->do_part([&] {
    if (broken_) throw Error(*broken_);
    for (const auto& [name, parameter] : parameters_) {
      task.call->reply.tensors.push_back(
          {name, parameter->shape(), Array<float>::copy_of(parameter->values())});
    }
  });
}

Prepared DenseShard::run(const PrepareDenseTask& task) {
  return {task.ticket, failure_of([&] { prepare(task); })};
}

void DenseShard::prepare(const PrepareDenseTask& task) {
  if (broken_) throw Error(*broken_);
  PreparedChange change{task.optimizer};
  for (DensePart& tensor : whole_tensors(task.parts)) {
    check_finite_tensor(tensor.name, tensor.values);
    if (task.kind == ChangeKind::push) {
      change.gradients.push_back(std::move(tensor));
    } else {
      change.parameters[tensor.name] = std::make_shared<DenseParameter>(
          tensor.name, tensor.shape, tensor.values, task.optimizer);
    }
  }
  prepared_.emplace(task.ticket, std::move(change));
}

void DenseShard::run(const ApplyTask& task) {
  if (!broken_) {
    if (const auto failure = failure_of([&] { apply(task); })) {
      broken_ = lost_change("the shard of dense parameters", *failure);
    }
  }
  for (const Ticket ticket : task.tickets) prepared_.erase(ticket);
  applied_ = task.version;
}

void DenseShard::apply(const ApplyTask& task) {
  PreparedChange& first = prepared_.at(task.tickets.front());
  for (const auto& replaced : first.parameters) parameters_.erase(replaced.first);
  parameters_.merge(first.parameters);

  std::map<std::string_view, std::vector<const DensePart*>> gradients;
  for (const Ticket ticket : task.tickets) {
    for (const DensePart& part : prepared_.at(ticket).gradients)
      gradients[part.name].push_back(&part);
  }
  for (const auto& [name, parts] : gradients) {
    std::shared_ptr<DenseParameter>& parameter = parameters_.at(std::string(name));
    if (shared_.erase(parameter.get()) > 0)
      parameter = std::make_shared<DenseParameter>(*parameter);
    step(*parameter, parts, task.step.rule_for(first.optimizer), task.step.ranks);
  }
}

void DenseShard::run(const SetOptimizerTask& task) {
  const auto renew = [&](Parameters& parameters) {
    for (auto& [name, parameter] : parameters) {
      parameter = std::make_shared<DenseParameter>(name, parameter->shape(), parameter->values(),
                                                   task.optimizer);
    }
  };
  const std::optional<Error> failure = failure_of([&] {
    renew(parameters_);
    for (auto& [ticket, change] : prepared_) {
      change.optimizer = task.optimizer;
      renew(change.parameters);
    }
  });
  if (failure) broken_ = lost_change("the shard of dense parameters", *failure);
  shared_.clear();
  applied_ = task.version;
}

void DenseShard::restore(const std::vector<DenseValues>& parameters, const Optimizer& optimizer) {
  for (const auto& [name, shape, values, slots] : parameters) {
    parameters_[name] = std::make_shared<DenseParameter>(name, shape, values, optimizer);
    parameters_[name]->set_slots(slots);
  }
}

void DenseShard::run(const MarkTask& task) {
  marked_ = SnapshotPiece{task.snapshot, task.source, SnapshotPiece::Kind::last, broken_};
  marked_->applied = applied_;
  for (const auto& [name, parameter] : parameters_) {
    const std::span<const float> values = parameter->values();
    const std::span<const float> slots = parameter->slots();
    marked_->dense.push_back({name,
                              parameter->shape(),
                              {parameter, values.data(), values.size()},
                              {parameter, slots.data(), slots.size()}});
    shared_.insert(parameter.get());
  }
}

void DenseShard::run(const DrainTask& task) {
  if (marked_ && marked_->snapshot == task.snapshot)
    task.snapshot->send(*std::exchange(marked_, {}));
}

void DenseShard::run(const SettleTask&) {
  marked_.reset();
  shared_.clear();
}

}  // namespace embank
