package scsi

import "github.com/srpinit/srpinit/internal/wire"

// ActionReportOpcodes is a service action of OpMaintenanceIn.
const ActionReportOpcodes = 0x0c

// reportOne is the reporting option for one command that has no service actions.
const reportOne = 1

// CommandSupportLen covers all of CommandSupport.
const CommandSupportLen = 4

// ReportOpcode returns a REPORT SUPPORTED OPERATION CODES that asks about op, which must have no service actions.
func ReportOpcode(op Opcode) CDB {
	return CDB{byte(OpMaintenanceIn), ActionReportOpcodes, reportOne, byte(op), 9: CommandSupportLen}
}

// ReportedOpcode returns what a REPORT SUPPORTED OPERATION CODES asks about, if that is one command.
func (c *CDB) ReportedOpcode() (Opcode, bool) { return Opcode(c[3]), c[2] == reportOne }

// CommandSupport is the start of the answer to [ReportOpcode].
type CommandSupport struct {
	// Known is false if the unit cannot tell now.
	Known bool
	// Supported says that the unit has the command as the standard describes it.
	Supported bool
}

// The values of the SUPPORT field.
const (
	supportUnknown  = 0
	supportNone     = 1
	supportStandard = 3
)

// Append encodes s, with no usage data.
func (s *CommandSupport) Append(b []byte) []byte {
	var support byte
	switch {
	case s.Supported:
		support = supportStandard
	case s.Known:
		support = supportNone
	}
	return append(b, 0, support, 0, 0)
}

// Parse decodes the answer.
func (s *CommandSupport) Parse(b []byte) error {
	if err := wire.Need("command support", b, CommandSupportLen); err != nil {
		return err
	}
	support := b[1] & 7
	*s = CommandSupport{Known: support != supportUnknown, Supported: support == supportStandard}
	return nil
}
