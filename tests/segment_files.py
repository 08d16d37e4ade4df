"""Label files with named segments, laid out as 3D Slicer and planning systems write them."""

import nibabel
import numpy as np
import pydicom
import SimpleITK
from pydicom import uid

from formats import LPS, make_item, to_itk_image
from hybridseg.data.label_encoding import attach_encoding
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.transforms.load import LoadCased
from ultrasound import save_dicom

OBLIQUE = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.2, -0.1, 0.3) * (0.7, 1.3, 3), [-105.3, 29.1, 840]
)


def save_segmentation(path, segments, affine):
    """Save a .seg.nrrd from (name, layer, label value, boolean mask) tuples."""
    layers = np.zeros((1 + max(s[1] for s in segments), *segments[0][3].shape), np.uint8)
    for _, layer, value, selected in segments:
        layers[layer][selected] = value
    images = [to_itk_image(layer, affine) for layer in layers]
    image = SimpleITK.Compose(images) if len(images) > 1 else images[0]
    for index, segment in enumerate(segments):
        for field, value in zip(("Name", "Layer", "LabelValue"), segment, strict=False):
            image.SetMetaData(f"Segment{index}_{field}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, path, True)
    return path


def make_rectangle(first, last, slice_index):
    """Return the (x, y, z) vertices around the pixels from `first` to `last` on both axes."""
    low, high = first - 0.5, last + 0.5
    return np.array(
        [(x, y, slice_index) for x, y in ((low, low), (high, low), (high, high), (low, high))]
    )


def save_rtstruct(path, rois, affine, series="1.2.1", frame_of_reference="1.4"):
    """Save contours, given by ROI name in voxel indices. One vertex makes a POINT."""

    def make_contour(indices):
        points = nibabel.affines.apply_affine(LPS @ affine, indices)
        return make_item(
            ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
            NumberOfContourPoints=len(points),
            ContourData=[f"{value:.3f}" for value in points.ravel()],
        )

    study = make_item(RTReferencedSeriesSequence=[make_item(SeriesInstanceUID=series)])
    dataset = make_item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.8",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            make_item(FrameOfReferenceUID=frame_of_reference, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame_of_reference)
            for n, name in enumerate(rois, 1)
        ],
        ROIContourSequence=[
            make_item(ReferencedROINumber=n, ContourSequence=list(map(make_contour, contours)))
            for n, contours in enumerate(rois.values(), 1)
        ][::-1],
    )
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return save_dicom(path, dataset)


def load_cases(cases, declared=None, description=None):
    """Return the cases as training loads them, and the classes."""
    survey = MaskSurvey.from_cases(cases, [description] if description else [])
    encoding = survey.infer_encoding(declared or survey.get_segment_labels())
    return list(map(LoadCased(None), attach_encoding(cases, encoding))), encoding.labels
