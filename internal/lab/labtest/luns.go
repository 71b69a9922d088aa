package labtest

// LUNTools starts a script for the target, in a port group's directory. It defines these functions:
//
//	mk NAME MIB SERIAL   makes a disk
//	map LUN NAME         gives it to all initiators
//	unmap LUN            takes it away
func LUNTools(group string) string {
	return `core=/sys/kernel/config/target/core/fileio_0; cd ` + group + `
	mk() { mkdir $core/$1; echo fd_dev_name=/run/guest/$1.img,fd_dev_size=$(($2 << 20)),fd_buffered_io=1 >$core/$1/control
		echo 1 >$core/$1/enable; echo $3-0000-0000-0000-000000000000 >$core/$1/wwn/vpd_unit_serial; }
	map() { mkdir lun/lun_$1; ln -s $core/$2 lun/lun_$1/disk
		for a in acls/*; do mkdir $a/lun_$1; ln -s $PWD/lun/lun_$1 $a/lun_$1/lun; done; }
	unmap() { rm acls/*/lun_$1/lun; rmdir acls/*/lun_$1; rm lun/lun_$1/disk; rmdir lun/lun_$1; }
	`
}
