"""One volume in each format that users bring. Writers take (x, y, z) values and a RAS affine."""

import gzip
import shutil

import imagecodecs
import nibabel
import numpy as np
import pydicom
import SimpleITK
from pydicom import encaps, uid

from scans import save
from ultrasound import save_dicom

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
SHIFT = 1024


def make_item(**tags):
    (dataset := pydicom.Dataset()).update(tags)
    return dataset


def _format_decimals(values):
    return [f"{value:.8g}" for value in values]


def make_slices(values, affine, series="1"):
    """Return a CT series that has a patient name."""
    lps, sizes = LPS @ affine, nibabel.affines.voxel_sizes(affine)
    datasets = []
    for index in range(values.shape[2]):
        dataset = make_item(
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=f"1.2.{series}.{index + 1}",
            SeriesInstanceUID=f"1.2.{series}",
            StudyInstanceUID="1.3",
            FrameOfReferenceUID="1.4",
            Modality="CT",
            PatientName="Private^Name",
            ImagePositionPatient=_format_decimals((lps @ [0, 0, index, 1])[:3]),
            ImageOrientationPatient=_format_decimals((lps[:3, :2] / sizes[:2]).T.ravel()),
            PixelSpacing=_format_decimals(sizes[1::-1]),
            SliceThickness=_format_decimals([sizes[2]])[0],
            RescaleSlope=1,
            RescaleIntercept=-SHIFT,
        )
        datasets.append(set_pixels(dataset, (values[..., index].T + SHIFT).clip(0)))
    return datasets


def set_pixels(dataset, pixels, photometric="MONOCHROME2", kind="u2"):
    stored = np.ascontiguousarray(pixels, kind)
    dataset.set_pixel_data(stored, photometric, 16, generate_instance_uid=False)
    return dataset


def save_series(directory, datasets, name="{:03}.dcm"):
    for number, dataset in enumerate(datasets):
        save_dicom(directory / name.format(number), dataset)
    return directory


def _make_series_writer(change):
    def write(directory, values, affine):
        datasets = make_slices(values, affine)
        for index, dataset in enumerate(datasets):
            change(dataset, index)
        return save_series(directory, datasets)

    return write


def _make_compressed_writer(syntax, encode):
    def change(dataset, _):
        dataset.PixelData = encaps.encapsulate([encode(dataset.pixel_array)])
        dataset["PixelData"].is_undefined_length = True
        dataset.file_meta.TransferSyntaxUID = syntax

    return _make_series_writer(change)


def _apply_rescale(dataset, index):
    set_pixels(dataset, dataset.pixel_array * 2 ** (index % 3))
    dataset.RescaleSlope = 0.5 ** (index % 3)


def _make_signed(dataset, _):
    set_pixels(dataset, dataset.pixel_array.astype(int) - SHIFT, kind="i2")
    dataset.RescaleIntercept = 0


def _save_export(directory, values, affine):
    """Save shuffled, unnamed files with a duplicate slice, a localizer, a report and OS files."""
    datasets = make_slices(values, affine)
    localiser = make_slices(values[:5], affine, "2")[0]
    localiser.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    report = make_item(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="1.5")
    report.file_meta = pydicom.FileMetaDataset()
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    shuffled = [datasets[n] for n in np.random.default_rng(0).permutation(len(datasets))]
    save_series(directory, [*shuffled, localiser, report], "1.2.840.{}")
    shutil.copy(directory / "1.2.840.0", directory / "1.2.840.0 (1)")
    (directory / "Thumbs.db").write_text("no image")
    return directory


def _save_without_preamble(directory, values, affine):
    directory.mkdir(parents=True)
    for number, dataset in enumerate(make_slices(values, affine)):
        del dataset.file_meta
        dataset.save_as(directory / f"IM{number}", implicit_vr=True, little_endian=True)
    return directory


def _save_enhanced(path, values, affine):
    datasets = make_slices(values, affine)[::-1]

    def move_tags(source, *tags):
        return [make_item(**{tag: source.pop(tag).value for tag in tags})]

    frames = np.stack([dataset.pixel_array for dataset in datasets])
    per_frame = [
        make_item(PlanePositionSequence=move_tags(d, "ImagePositionPatient")) for d in datasets
    ]
    first = datasets[0]
    shared = make_item(
        PixelMeasuresSequence=move_tags(first, "PixelSpacing", "SliceThickness"),
        PlaneOrientationSequence=move_tags(first, "ImageOrientationPatient"),
        PixelValueTransformationSequence=move_tags(first, "RescaleSlope", "RescaleIntercept"),
    )
    first.PerFrameFunctionalGroupsSequence, first.SharedFunctionalGroupsSequence = (
        per_frame,
        [shared],
    )
    first.SOPClassUID = uid.EnhancedCTImageStorage
    return save_dicom(path, set_pixels(first, frames))


def to_itk_image(values, affine):
    lps, sizes = LPS @ affine, nibabel.affines.voxel_sizes(affine)
    image = SimpleITK.GetImageFromArray(values.T, isVector=False)
    image.SetSpacing(sizes.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / sizes).ravel().tolist())
    return image


def get_itk_affine(image):
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return LPS @ nibabel.affines.from_matvec(axes, image.GetOrigin())


def save_itk(path, values, affine, compressed=False, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = to_itk_image(values, affine)
    for key, text in tags.items():
        image.SetMetaData(key, text)
    SimpleITK.WriteImage(image, path, compressed)
    return path


def _save_compressed_itk(path, values, affine):
    return save_itk(path, values, affine, compressed=True)


def _save_pair(path, values, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Pair(values, affine).to_filename(path)
    return path


def _save_uncompressed(path, values, affine):
    path.write_bytes(gzip.decompress(save(path, values, affine).read_bytes()))
    return path


WRITERS = {
    "plain.nii": save,
    "unpacked.nii.gz": _save_uncompressed,
    "pair.hdr": _save_pair,
    "packed.nrrd": _save_compressed_itk,
    "apart.nhdr": save_itk,
    "whole.mha": _save_compressed_itk,
    "split.mhd": save_itk,
    "zipped.mhd": _save_compressed_itk,
    "series": _make_series_writer(lambda *_: None),
    "export.1": _save_export,
    "old": _save_without_preamble,
    "rescaled": _make_series_writer(_apply_rescale),
    "signed": _make_series_writer(_make_signed),
    "inverted": _make_series_writer(lambda d, _: set_pixels(d, ~d.pixel_array, "MONOCHROME1")),
    "rle": _make_series_writer(
        lambda d, _: d.compress(uid.RLELossless, generate_instance_uid=False)
    ),
    "jpeg": _make_compressed_writer(uid.JPEGLosslessSV1, lambda a: imagecodecs.ljpeg_encode(a)),
    "jpeg_ls": _make_compressed_writer(uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "j2k": _make_compressed_writer(
        uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k")
    ),
    "enhanced.dcm": _save_enhanced,
}


def reorient_volume(values, affine, order, flips):
    image = nibabel.Nifti1Image(values, affine).as_reoriented(np.transpose([order, flips]))
    return np.ascontiguousarray(image.dataobj), image.affine


def sample_at_voxels(values, affine, shape, target_affine):
    """Return ``values`` at the voxel centers of another grid, which must all coincide."""
    indices = np.moveaxis(np.indices(shape), 0, -1)
    positions = nibabel.affines.apply_affine(np.linalg.solve(affine, target_affine), indices)
    assert np.abs(positions - np.rint(positions)).max() < 0.01
    assert positions.min() > -0.5
    return values[tuple(np.moveaxis(np.rint(positions).astype(int), -1, 0))]
