const digest = text => [...text].reduce((sum, char) => Math.imul(sum, 31) + char.charCodeAt(0) >>> 0, 7).toString(16);
const gl = attempt(() => document.createElement("canvas").getContext("webgl"));
const payload = {
  webdriver: Boolean(navigator.webdriver),
  hasPlugins: attempt(() => navigator.plugins.length) > 0,
  gpuRenderer: attempt(() => gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info").UNMASKED_RENDERER_WEBGL)),
  cpu: navigator.hardwareConcurrency || 0,
  memory: navigator.deviceMemory || 0,
  screen: { width: screen.width, height: screen.height },
  window: { innerWidth, innerHeight },
  colorDepth: screen.colorDepth,
  langLength: navigator.languages.length,
  language: navigator.language,
  languages: navigator.languages.slice(0, 10),
  platform: navigator.platform,
  timezone: attempt(() => Intl.DateTimeFormat().resolvedOptions().timeZone),
  canvasFp: attempt(() => {
    const canvas = document.createElement("canvas");
    canvas.getContext("2d").fillText("Inline \u2713", 2, 20);
    return digest(canvas.toDataURL());
  }),
  webglFp: attempt(() => digest(gl.getSupportedExtensions().join())),
  mathFp: digest([Math.tan(-1e300), Math.sinh(1), Math.expm1(1)].join()),
  webcam: Boolean(navigator.mediaDevices),
};
const lifetime = part("progress").dataset.lifetime;
attempt(() => {
  document.cookie = `deflect_integrity=${btoa(JSON.stringify(payload))}; Path=/; Max-Age=${lifetime}; SameSite=Lax`;
});
