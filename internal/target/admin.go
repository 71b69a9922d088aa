package target

import "github.com/srpinit/srpinit/internal/wire/scsi"

// The methods of this file do for tests what an administrator does on an array.
// They may be called while the disk is served. Like Linux's target for most changes, they raise no unit attention.

// SetMapped hides the disk from all initiators, or shows it again at the LUNs that it had.
func (d *Disk) SetMapped(mapped bool) { d.unmapped.Store(!mapped) }

// SetProtected switches write protection on or off. A disk that was opened read-only stays so.
func (d *Disk) SetProtected(protected bool) { d.protected.Store(protected) }

// Resize makes the disk the first size bytes of its file.
func (d *Disk) Resize(size int64) { d.blocks.Store(uint64(size / int64(d.BlockSize))) }

// Rename gives the disk another WWID, as if another disk had taken its LUNs.
func (d *Disk) Rename() { d.naa.Add(1) }

// CloneOf gives the disk the WWID of another, as a copy of that disk may have.
func (d *Disk) CloneOf(original *Disk) { d.naa.Store(original.naa.Load()) }

// Refuse fails every command but INQUIRY and REPORT LUNS with sense, or with nil ends that.
func (d *Disk) Refuse(sense *scsi.Sense) { d.refusal.Store(sense) }

// ShowUnreachable makes INQUIRY give the qualifier 001b on an unavailable port.
func (d *Disk) ShowUnreachable() { d.unreachable.Store(true) }

func (d *Disk) mappedToLUNs() bool { return d != nil && !d.unmapped.Load() }

func (d *Disk) writeProtected() bool { return d.ReadOnly || d.protected.Load() }

func (d *Disk) blockCount() scsi.LBA { return scsi.LBA(d.blocks.Load()) }
