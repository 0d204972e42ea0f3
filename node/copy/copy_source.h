#pragma once

#include "embank/client.h"
#include "node/copy/copy_command.h"
#include "storage/copy/copy_plan.h"

namespace embank {

// Where `embank copy` takes checkpoints from: a path, a URL or a node.
class CopySource {
 public:
  virtual ~CopySource() = default;

  // Sees to it that the newest checkpoint is the store's newest state: a node writes one, and a
  // folder whose log is ahead is refused. A watch only warns of that, as it waits for the next one.
  virtual void catch_up() = 0;
  // A text that is cheap to get, and changes whenever plan() would.
  virtual std::string fingerprint() = 0;
  virtual CopyPlan plan() = 0;
};

// Whether the text is HOST:PORT, and no file has that name.
bool is_node_address(const Path& text);

// The arguments must outlive the result. `client` has the callbacks for calls to a node.
std::unique_ptr<CopySource> open_copy_source(const CopyOptions& options,
                                             const CopyTerminal& terminal, ClientOptions client);

}  // namespace embank
