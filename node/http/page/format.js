export const UNKNOWN = "–";

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

const threeDigits = (number) =>
  String(number >= 100 ? Math.round(number) : Number(number.toPrecision(3)));

function scaled(number, step, units) {
  let unit = 0;
  for (; number >= step - 0.5 && unit < units.length - 1; unit++) number /= step;
  return threeDigits(number) + units[unit];
}

const grouped = new Intl.NumberFormat("en-US");

export const count = (number) => (number === null ? UNKNOWN : grouped.format(number));
export const compact = (number) => scaled(number, 1000, ["", "k", "M", "G", "T"]);
export const bytes = (number) => scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const latency = (seconds) => scaled(seconds * 1e6, 1000, [" µs", " ms", " s"]);

export function age(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}
