#include "core/model/local_path.h"

#include "core/model/errors.h"

namespace embank {

void check_not_url(std::string_view what, const std::filesystem::path& path) {
  // One slash is enough, since Python's pathlib turns "s3://bucket" into "s3:/bucket". Colons may
  // come before it, as in fsspec's "simplecache::s3://bucket".
  const std::string text = lowercase(path.native());
  const std::size_t slash = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-._:");
  const bool starts_with_letter = text[0] >= 'a' && text[0] <= 'z';
  if (!starts_with_letter || slash == std::string::npos || text.compare(slash - 1, 2, ":/") != 0)
    return;
  throw invalid_argument(what, " is the URL ", quote(path.native()),
                         ", but embank works only with files: give a local or mounted path, and "
                         "copy to or from there");
}

}  // namespace embank
