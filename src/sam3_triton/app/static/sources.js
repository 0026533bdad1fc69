// Where pictures come from: the file dialog, a drop, the clipboard and the webcam.
import { current, listenIn, publish, subscribe } from "./shared.js";

export function mountSources(parts, open) {
  function take(file) {
    stopCamera();
    if (file) open(file);
  }

  parts.upload.onclick = parts.invitation.onclick = () => parts.input.click();
  parts.input.onchange = () => {
    take(parts.input.files[0]);
    parts.input.value = ""; // or choosing the same file again would do nothing
  };

  listenIn("image", "paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of copied text beside the text itself.
    const typing = event.target.matches?.("input, textarea") && types.includes("text/plain");
    if (!files.length || (typing && types.includes("text/html"))) return;
    event.preventDefault();
    take(files[0]);
  });

  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  listenIn("image", "dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    parts.root.classList.add("dropping");
  });
  listenIn("image", "dragleave", () => parts.root.classList.remove("dropping"));
  listenIn("image", "drop", (event) => {
    parts.root.classList.remove("dropping");
    if (!hasFiles(event)) return;
    event.preventDefault();
    take(event.dataTransfer.files[0]);
  });

  function stopCamera() {
    for (const track of parts.video.srcObject?.getTracks() ?? []) track.stop();
    parts.video.srcObject = null;
    parts.shoot.disabled = true;
    parts.root.dataset.mode = current("picture") ? "picture" : "empty";
  }

  parts.webcam.onclick = async () => {
    if (!navigator.mediaDevices) {
      return publish("problem", "Browsers allow the webcam only on localhost or over HTTPS.");
    }
    try {
      const video = { facingMode: "environment", width: { ideal: 1920 } };
      const stream = await navigator.mediaDevices.getUserMedia({ video });
      stopCamera();
      parts.video.srcObject = stream;
      parts.root.dataset.mode = "camera";
    } catch (error) {
      publish("problem", `Cannot open the webcam: ${error.message}`);
    }
  };
  parts.video.onplaying = () => (parts.shoot.disabled = false);
  parts.cancel.onclick = stopCamera;
  subscribe("tab", stopCamera); // or it would stay on, out of sight
  parts.shoot.onclick = () => {
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [parts.video.videoWidth, parts.video.videoHeight];
    canvas.getContext("2d").drawImage(parts.video, 0, 0);
    canvas.toBlob((blob) => take(new File([blob], "webcam.jpg")), "image/jpeg", 0.95);
  };
  return stopCamera;
}
