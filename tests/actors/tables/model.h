// A store's tables and drafts as plain maps, which do what the docs say of each change.
//
// A row is one number, trained by SGD with a momentum of 0 or 1 on small whole gradients. That is
// exact in float16 too, so everything is compared with ==.
#pragma once

#include <map>

#include "core/requests/requests.h"
#include "core/training/adoption.h"

namespace embank::testing {

// The ids 0 to kModelIds - 1 are used.
inline constexpr Id kModelIds = 8;

struct ModelTable {
  struct Row {
    float value = 0;
    float velocity = 0;
    std::uint64_t touched = 0;  // By the table's clock.
  };

  TableInfo info;
  std::map<Id, Row> rows;

  // The ids in use that the table's vocabulary allows.
  static std::vector<Id> ids_for(const TableSpec& spec);

  // These fail the test unless the store has what the model has.
  void check_info(const TableInfo& stored) const;
  void check_rows(std::span<const Id> ids, const Rows& stored) const;
  void check_present(std::span<const Id> ids, const std::uint8_t* present) const;
};

class TableModel {
 public:
  // Makes the next version, of one change or of the pushes of one round. It fails the test if the
  // store should have refused them.
  void apply(const std::vector<const Change*>& changes);

  // Fails the test if there is no such table, or it has another id.
  const ModelTable& table(const TableRef& table) const;
  const std::map<std::string, ModelTable>& tables() const { return tables_; }
  const std::map<TableId, ModelTable>& drafts() const { return drafts_; }

  void check_catalog(const std::vector<TableInfo>& tables,
                     const std::vector<TableInfo>& drafts) const;

 private:
  ModelTable& own(const TableRef& table);
  void push(const std::vector<const Change*>& round);
  void assign(const AssignRows& assign);
  void create(const CreateTable& create);
  void alter(ModelTable& table, const TableSpec& spec);
  void adopt(ModelTable& table, const Adoption& adoption);
  void publish(const Publication& publication);

  std::map<std::string, ModelTable> tables_;
  std::map<TableId, ModelTable> drafts_;
  TableId last_id_ = 0;
};

}  // namespace embank::testing
