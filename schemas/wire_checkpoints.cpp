#include "schemas/wire.h"

namespace embank::wire {

void write(schema::WhichCheckpoint::Builder to, const WhichCheckpoint& which) {
  to.setId(text(which.id));
  to.setVersion(or_minus_one(which.version));
}

WhichCheckpoint read(schema::WhichCheckpoint::Reader from) {
  return {read(from.getId()), unless_negative(from.getVersion())};
}

void write(schema::CheckpointInfo::Builder to, const CheckpointInfo& info) {
  to.setId(text(info.id));
  to.setVersion(info.version);
  to.setPath(text(info.path));
  to.setBytes(info.bytes);
  to.setFull(info.full);
  to.setAutomatic(info.automatic);
  to.setCreated(text(info.created));
}

CheckpointInfo read(schema::CheckpointInfo::Reader from) {
  return {read(from.getId()), from.getVersion(),   read(from.getPath()),   from.getBytes(),
          from.getFull(),     from.getAutomatic(), read(from.getCreated())};
}

void write(schema::Storage::Builder to, const StorageStatus& storage) {
  to.setDurability(text(storage.durability));
  to.setLogBytes(storage.log_bytes);
  to.setCheckpointDir(text(storage.checkpoint_dir));
  to.setCheckpointVersion(or_minus_one(storage.checkpoint_version));
  to.setCheckpointRunning(storage.checkpoint_running);
  to.setCheckpointError(text(storage.checkpoint_error));
  to.setCheckpointAgeSeconds(storage.checkpoint_age_seconds.value_or(-1));
}

StorageStatus read(schema::Storage::Reader from) {
  const double age = from.getCheckpointAgeSeconds();
  return {read(from.getDurability()),
          from.getLogBytes(),
          read(from.getCheckpointDir()),
          unless_negative(from.getCheckpointVersion()),
          from.getCheckpointRunning(),
          read(from.getCheckpointError()),
          age >= 0 ? std::optional(age) : std::nullopt};
}

void write(schema::Follower::Builder to, const FollowerStatus& follower) {
  to.setFolder(text(follower.folder));
  to.setCheckpoint(text(follower.checkpoint));
  to.setNewestVersion(follower.newest_version);
  to.setLagSeconds(follower.lag_seconds);
  to.setAgeSeconds(follower.age_seconds);
  to.setProblem(text(follower.problem));
}

FollowerStatus read(schema::Follower::Reader from) {
  return {read(from.getFolder()), read(from.getCheckpoint()), from.getNewestVersion(),
          from.getLagSeconds(),   from.getAgeSeconds(),       read(from.getProblem())};
}

}  // namespace embank::wire
