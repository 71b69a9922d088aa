package scsi

// What the virtual disks of SCST report about themselves.
const (
	// SCSTFileVendor and SCSTBlockVendor are defaults, which an administrator can change.
	SCSTFileVendor  = "SCST_FIO"
	SCSTBlockVendor = "SCST_BIO"
	// SCSTArchitecture is the first version descriptor, SAM-4 revision 14. SCSTCommandSet is SPC-4 revision 23.
	SCSTArchitecture = 0x008b
	SCSTCommandSet   = 0x0463
	// SCSTSelfTestTime is in the control page.
	SCSTSelfTestTime = 0x024b
)
