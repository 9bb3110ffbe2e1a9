import "./styles.css";
import { Weather } from "./parts";

export default {
  weather: Weather,
  // A name that would break out of an attribute, a string and the SDK's template.
  [`"'></script>{{shadowRootId}}&amp;\\ü`]: () => <p>An odd name</p>,
};
