"""Naming the format of a file that its reader rejected, so that a refusal gives the true cause."""

import gzip
import re
import zlib
from contextlib import suppress
from pathlib import Path

HEADER_BYTES = 2048
UNSUPPORTED = {
    "FreeSurfer MGH or MGZ": rb"\0\0\0\x01(\0\0..){4}\0\0\0[\0-\x0b]",
    "MINC 1 or NetCDF": rb"CDF[\x01\x02]",
    "MINC 2 or other HDF5": rb"\x89HDF\r\n",
    "MATLAB": rb"MATLAB \d",
    "NumPy": rb"\x93NUMPY",
    "Philips PAR/REC": rb"# === DATA DESCRIPTION FILE",
    "AFNI": rb"\s*type\s*= \w+-attribute",
    "VTK": rb"# vtk DataFile|(<\?xml[^>]*>\s*)?<VTKFile",
    "MRtrix": rb"mrtrix image",
    "ECAT": rb"MATRIX7",
    "Interfile": rb"(?i:!INTERFILE)",
    "ENVI": rb"ENVI\s",
    "GIPL": rb".{252}\xef\xff\xe9\xb0",
    "MRC": rb".{208}MAP ",
    "Zeiss CZI": rb"ZISRAWFILE",
    "Nikon ND2": rb"\xda\xce\xbe\x0a",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG-LS": rb"\xff\xd8(\xff[\xe0-\xef].*?)?\xff\xf7\0",
    "JPEG of more than 8 bits": rb"\xff\xd8.*?\xff[\xc1-\xc3]\0[\x0b\x11][\x09-\x10]",
    "HEIF or AVIF": rb"....ftyp(hei[cx]|mif1|avi[fs])",
    "video": rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3|\0\0\x01[\xb3\xba]|\x30\x26\xb2\x75",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Photoshop": rb"8BPS",
    "PAM or color PFM": rb"P[7F]\s",
    "PDF": rb"%PDF-",
    "SVG": rb"(<\?xml[^>]*>\s*)?<svg",
    "archive": rb"PK\x03\x04|7z\xbc\xaf|Rar!|.{257}ustar",
    "bzip2, xz or Zstandard": rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd",
}
SUPPORTED = {
    "NIfTI": ((".nii", ".hdr"), rb".{344}n[+i]1\0|....n[+i]2\0"),
    "NRRD": ((".nrrd", ".nhdr"), rb"NRRD000"),
    "MetaImage": ((".mha", ".mhd"), rb"ObjectType\s*=\s*Image"),
    "DICOM": ((".dcm",), rb".{128}DICM"),
    "PNG": ((".png",), rb"\x89PNG\r\n"),
    "JPEG": ((".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff"),
    "TIFF": ((".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]"),
}
LFS_POINTER = b"version https://git-lfs"


def explain_rejection(path: Path) -> str:
    """Return the cause for a file whose format a reader did not recognize."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header:
        return "is an empty file"
    if header.startswith(LFS_POINTER):
        return "is a Git LFS pointer to a file that was not downloaded. Run git lfs pull"
    is_gzip = header.startswith(b"\x1f\x8b")
    if is_gzip:
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as stream:
            header = stream.read(HEADER_BYTES)
    for name, pattern in UNSUPPORTED.items():
        if re.match(pattern, header, re.DOTALL):
            return f"its format, {name}, is not supported. Convert it to NIfTI, PNG or TIFF"
    for name, (suffixes, pattern) in SUPPORTED.items():
        if re.match(pattern, header, re.DOTALL):
            if is_gzip and name != "NIfTI":
                return f"is gzip-compressed {name}, which is not supported. Decompress it"
            if not path.name.lower().removesuffix(".gz").endswith(suffixes):
                return f"is a {name} file, but its name does not end in {suffixes[0]}"
            return f"is a {name} file with an invalid or unsupported header"
    return "is not an image in a supported format"
