# A boot sector that copies the sectors after it into memory and jumps to an uncompressed Linux by
# its PVH entry point. A real boot loader and a decompression would take Bochs minutes.
# guest_disk.py writes the table.

        .set ATA_DATA, 0x1f0
        .set ATA_SECTOR_COUNT, 0x1f2    # The four address bytes and the command follow.
        .set ATA_CONTROL, 0x3f6
        .set ATA_READ, 0x20
        .set ATA_BUSY, 0x80
        .set ATA_DATA_READY, 0x08

        .code16
        .globl _start
_start: cli
        cld
        xor %ax, %ax
        mov %ax, %ds
        in $0x92, %al                   # Open the A20 gate.
        or $2, %al
        out %al, $0x92
        lgdt gdt_pointer
        mov $1, %eax                    # Protected mode, without paging.
        mov %eax, %cr0
        ljmp $8, $protected

        .code32
protected:
        mov $16, %ax
        mov %ax, %ds
        mov %ax, %es
        mov %ax, %ss
        mov $ATA_CONTROL, %dx           # No disk interrupts.
        mov $2, %al
        out %al, %dx
        mov $1, %ebx                    # The next sector.
        mov $extents, %esi

next_extent:
        mov (%esi), %edi                # Where it goes.
        mov 4(%esi), %ebp               # Sectors left.
        add $8, %esi
next_sector:
        mov $ATA_SECTOR_COUNT, %dx
        mov $1, %al
        out %al, %dx
        lea 0xe0000000(%ebx), %eax      # Linear addressing, first disk.
        .rept 4
        inc %dx
        out %al, %dx
        shr $8, %eax
        .endr
        inc %dx
        mov $ATA_READ, %al
        out %al, %dx
wait:   in %dx, %al                     # The same port gives the status.
        and $(ATA_BUSY | ATA_DATA_READY), %al
        cmp $ATA_DATA_READY, %al
        jne wait
        mov $ATA_DATA, %dx
        mov $256, %ecx
        rep insw
        inc %ebx
        dec %ebp
        jnz next_sector
        cmp $entry, %esi
        jne next_extent

        mov start_info, %ebx
        jmp *entry

        .p2align 3
gdt:    .quad 0, 0x00cf9a000000ffff, 0x00cf92000000ffff  # Null, flat code, flat data.
gdt_pointer:
        .word gdt_pointer - gdt - 1
        .long gdt

        .org 0x180
extents:    .long 0, 0, 0, 0            # Address and sectors, twice.
entry:      .long 0
start_info: .long 0

        .org 510
        .word 0xaa55
