package health

// Cause is the kind of a finding. Scripts and alert rules match it, so its values never change.
type Cause string

// The causes. docs/health.md explains each.
const (
	// Of the host.
	CauseUnreadable   Cause = "unreadable"
	CauseConfigBroken Cause = "config_broken"

	// Of a target.
	CauseNoAdapter     Cause = "no_adapter"
	CauseNotAttached   Cause = "not_attached"
	CauseDaemonStopped Cause = "daemon_stopped"
	CauseNoPath        Cause = "no_path"
	CauseTooFewPaths   Cause = "too_few_paths"
	CauseNoDisk        Cause = "no_disk"
	CauseWritable      Cause = "writable"

	// Of a path.
	CausePathLost Cause = "path_lost"
	CausePathDown Cause = "path_down"
	CauseRefused  Cause = "refused"
	CauseStalled  Cause = "stalled"
	CauseDrained  Cause = "drained"

	// Of a disk.
	CauseLUNAbsent    Cause = "lun_absent"
	CauseLUNRetired   Cause = "lun_retired"
	CauseMapFailed    Cause = "map_path_failed"
	CauseMapLacks     Cause = "map_lacks_path"
	CauseUnavailable  Cause = "alua_unavailable"
	CauseNoActivePath Cause = "no_active_path"
	CauseLUNGone      Cause = "lun_gone"
	CauseLUNShrunk    Cause = "lun_shrunk"
	CauseLUNChanged   Cause = "lun_changed"
	CauseLUNReserved  Cause = "lun_reserved"
	CauseLUNRefusing  Cause = "lun_refusing"
	CauseWriteLost    Cause = "write_lost"
	CauseOffline      Cause = "disk_offline"
	CauseUnfenced     Cause = "disk_unfenced"
	CauseExportGone   Cause = "export_gone"
	CauseDiskFailing  Cause = "disk_failing"

	// Of a mount.
	CauseNotMounted    Cause = "not_mounted"
	CauseMountDead     Cause = "mount_dead"
	CauseMountNoPath   Cause = "mount_no_path"
	CauseMountReadOnly Cause = "mount_read_only"
)

// Causes is all of them. Among findings of one level, it is their order.
var Causes = []Cause{
	CauseUnreadable, CauseNoAdapter, CauseNotAttached, CauseDaemonStopped, CauseStalled, CauseNoPath, CauseNoDisk,
	CauseLUNGone, CauseLUNShrunk, CauseLUNChanged, CauseLUNReserved, CauseLUNRefusing, CauseWriteLost,
	CauseOffline, CauseUnfenced, CauseExportGone, CauseDiskFailing, CauseNoActivePath,
	CauseNotMounted, CauseMountDead, CauseMountNoPath, CauseMountReadOnly,
	CauseTooFewPaths, CauseRefused, CausePathDown, CausePathLost, CauseLUNAbsent, CauseMapFailed, CauseMapLacks,
	CauseUnavailable, CauseWritable, CauseLUNRetired, CauseDrained, CauseConfigBroken,
}
