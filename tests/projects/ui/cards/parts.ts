export { Weather } from "./weather";
